#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorcall {

/// Bounds on one message. A sender that passes one gets a UsageError, and a receiver refuses the
/// message before it allocates. Give every worker the same values.
struct Limits {
  /// Bytes in a message, its tensors included.
  uint64_t max_message_bytes = uint64_t{64} << 30U;
  /// Tensors in a message.
  size_t max_tensors = size_t{1} << 20U;
  /// Levels of structs and containers inside each other.
  int max_depth = 256;
};

}  // namespace tensorcall
