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

namespace detail {

/// Returns the backend's name, as TENSORCALL_BACKEND spells it.
constexpr const char* name_of(Backend backend) {
  if (backend == Backend::Auto) {
    return "auto";
  }
  return backend == Backend::TensorPipe ? "tensorpipe" : "process_group";
}

}  // namespace detail
}  // namespace tensorcall
