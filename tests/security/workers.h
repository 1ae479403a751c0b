// What the security tests' workers do.
#pragma once

#include <string>

#include <ATen/ops/arange.h>

#include <tensorcall/rpc/rpc.h>
#include <tensorcall/transport/socket.h>

#include "support/captured_log.h"
#include "support/files.h"
#include "support/support.h"

namespace tensorcall::test::security {

inline at::Tensor echo(const at::Tensor& tensor, const std::string& /*note*/) {
  return tensor;
}

inline void serve(Setup& worker) {
  worker.registry.add<&echo>();
}

inline void make_dynamic(Setup& worker) {
  worker.options.dynamic = true;
  worker.options.world_size.reset();
}

/// Whether a small and a large tensor come back from that worker.
inline bool serves(const AgentView& caller, const Target& worker, const std::string& note = "") {
  return std::ranges::all_of(std::array{4, 20'000}, [&](int size) {
    const at::Tensor sent = at::arange(size);
    return caller.rpc_sync<&echo>(worker, sent, note).equal(sent);
  });
}

}  // namespace tensorcall::test::security
