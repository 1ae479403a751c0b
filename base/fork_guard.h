#pragma once

#include <atomic>
#include <cstdint>

namespace tensorcall::detail {

/// This counter goes up in the child of each `fork` that happens while an agent runs.
extern std::atomic<uint32_t> fork_generation;

/// Tells an object whether it is a forked child's copy. The threads that served the original do
/// not exist in the child, and may have held any of its locks, so such a copy must do nothing.
class ForkGuard {
 public:
  bool inherited() const {
    // Testing for 0 first spares most processes a read of `generation_`, whose cache line other
    // threads write.
    const uint32_t now = fork_generation.load(std::memory_order_relaxed);
    return now != 0 && now != generation_;
  }
  /// Throws a UsageError, which calls the object `kind`, if it is inherited.
  void check(const char* kind) const {
    if (inherited()) [[unlikely]] {
      refuse(kind);
    }
  }
  /// Ends a forked child that would otherwise go on to do the work of its parent's thread.
  void exit_if_inherited() const {
    if (inherited()) [[unlikely]] {
      exit_child();
    }
  }

 private:
  [[noreturn]] static void refuse(const char* kind);
  [[noreturn]] static void exit_child();

  uint32_t generation_ = fork_generation.load(std::memory_order_relaxed);
};

}  // namespace tensorcall::detail
