#include "support/routes.h"

#include <catch2/catch_test_macros.hpp>

#include <tensorcall/base/environment.h>
#include <tensorcall/transport/tensorpipe/tensorpipe_transport.h>

namespace tensorcall::test {

bool uses_process_group() {
  return detail::tensorpipe_obstacle() ||
         detail::env_string("TENSORCALL_BACKEND") == "process_group";
}

void needs_tensorpipe_backend() {
  if (uses_process_group()) {
    SKIP("it needs the TensorPipe backend");
  }
}

bool pipes_everything() {
  return detail::env_flag("TENSORCALL_PIPE_EVERYTHING").value_or(false);
}

bool allows_shortcuts() {
  return detail::env_flag("TENSORCALL_SAME_HOST_SHORTCUTS").value_or(true);
}

}  // namespace tensorcall::test
