#pragma once

#include <cstdint>

namespace tensorcall {

enum class Backend : uint8_t {
  /// TensorPipe if every worker can use it, and otherwise ProcessGroup.
  Auto,
  TensorPipe,
  /// A c10d backend's send and receive, Gloo's by default.
  ProcessGroup,
};

/// TCP ports, both ends included.
struct PortRange {
  uint16_t first = 0;
  uint16_t last = 0;
};

}  // namespace tensorcall
