// A check that both ways to a worker work: that of small messages, and that of large tensors.
#pragma once

#include <algorithm>
#include <array>
#include <string>

#include <ATen/ops/arange.h>

#include <tensorcall/rpc/rpc.h>

namespace tensorcall::test {

inline at::Tensor echo_with_note(const at::Tensor& tensor, const std::string& /*note*/) {
  return tensor;
}

/// Whether a small and a large tensor come back from a worker that has `echo_with_note`.
inline bool serves(const AgentView& caller, const Target& worker, const std::string& note = "",
                   int large_size = 20'000) {
  return std::ranges::all_of(std::array{4, large_size}, [&](int size) {
    const at::Tensor sent = at::arange(size);
    return caller.rpc_sync<&echo_with_note>(worker, sent, note).equal(sent);
  });
}

/// The same, with a tensor of 4 MB.
inline bool serves_megabytes(const AgentView& caller, const Target& worker) {
  return serves(caller, worker, "", 500'000);
}

}  // namespace tensorcall::test
