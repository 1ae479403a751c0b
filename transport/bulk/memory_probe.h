#pragma once

#include <cstdint>
#include <string>

namespace tensorcall::detail {

/// Lets a peer find out whether it can read this process's memory, and finds there what it expects.
struct MemoryProbe {
  int32_t process = 0;
  uint64_t address = 0;
  std::string expected;

  bool succeeds() const;
};

/// Follows the wiping of what a probe points to. A peer that sees any later change to this
/// process's memory then sees the wipe too.
void publish_wipe();

/// Refuses tensors that were copied out of a sender that no longer vouches for its memory.
[[noreturn]] void throw_sender_gone();

}  // namespace tensorcall::detail
