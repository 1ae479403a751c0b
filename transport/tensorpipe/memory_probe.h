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

/// Refuses tensors that were copied out of a sender that no longer vouches for its memory.
[[noreturn]] void throw_sender_gone();

}  // namespace tensorcall::detail
