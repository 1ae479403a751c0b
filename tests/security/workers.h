// What the security tests' workers do.
#pragma once

#include <tensorcall/base/socket.h>
#include <tensorcall/rpc/rpc.h>

#include "support/captured_log.h"
#include "support/echo.h"
#include "support/files.h"
#include "support/support.h"

namespace tensorcall::test::security {

inline void serve(Setup& worker) {
  worker.registry.add<&echo_with_note>();
}

}  // namespace tensorcall::test::security
