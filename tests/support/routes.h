// Which ways messages take in this run, as the build and the TENSORCALL_* variables decide.
#pragma once

#include <cstdint>

#include <tensorcall/agent/runtime/stats.h>

namespace tensorcall::test {

/// Whether this run is on the ProcessGroup backend, which has no links or pipes.
bool uses_process_group();
/// Skips the test if it is.
void needs_tensorpipe_backend();

/// Whether small calls go through TensorPipe too.
bool pipes_everything();
/// Whether workers on one host may use something other than TCP.
bool allows_shortcuts();

/// What a worker has sent of messages that fit no frame.
inline uint64_t bulk_bytes(const Stats& stats) {
  return stats.traffic.pipe_bytes + stats.traffic.direct_bytes + stats.traffic.link_bytes;
}

}  // namespace tensorcall::test
