#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorcall {

/// Bounds on what peers can make a worker hold. Give every worker the same values.
struct Limits {
  // A sender that passes one of these three gets a UsageError, and a receiver fails that one
  // call before it allocates.

  /// Bytes in a message, its tensors included.
  uint64_t max_message_bytes = uint64_t{64} << 30U;
  /// Tensors in a message.
  size_t max_tensors = size_t{1} << 20U;
  /// Levels of structs and containers inside each other.
  int max_depth = 256;

  /// Bytes of small calls that one peer has not finished; as many again of calls with large
  /// tensors; and as many of replies that it has not received. A message counts as at least 4 KiB.
  /// Beyond it a caller waits for room, and gets an OverloadedError at its deadline.
  uint64_t max_queued_bytes = uint64_t{1} << 30U;
  /// Connections yet to show the token, beyond one for each peer. The oldest is closed.
  size_t max_unauthenticated_connections = 128;
};

}  // namespace tensorcall
