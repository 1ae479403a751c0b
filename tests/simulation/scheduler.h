#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <pthread.h>
#include <vector>

#include "simulation/random.h"

namespace tensorcall::test {

/// How roughly the scheduler treats a thread that could go on.
struct Preemption {
  /// At one in this many locks and unlocks, another thread may run first. Zero means never.
  int one_in = 8;
  /// One in this many of those preemptions lasts for a while, as on a crowded machine.
  int stall_one_in = 0;
  std::chrono::microseconds longest_stall = {};
  /// How long `sched_yield` can take.
  std::chrono::microseconds longest_yield{100};
};

/// While this lives, the thread that made it and all that descend from that thread run one at a
/// time, in an order that the seed decides. Their clock stands still until all of them wait, and
/// then jumps to the first deadline. A hang aborts the process with a list of the threads.
///
/// libc.cpp sends the threads' locks, waits and readings of the clock here. They must not wait in
/// any other way, such as on a socket. Only the one running thread calls this class, so it has no
/// lock, and data that the threads share needs none between two of their locks or waits.
class Scheduler {
 public:
  using Time = std::chrono::nanoseconds;
  static constexpr Time kNever = Time::max();
  static constexpr Time kStart = std::chrono::hours(1);

  explicit Scheduler(uint64_t seed, const Preemption& preemption = {});
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  /// Waits until the other threads have ended.
  ~Scheduler();

  /// Is equal for two runs if they switched between the same threads at the same times.
  uint64_t fingerprint() const { return fingerprint_; }

  // The rest is for libc.cpp.

  /// The calling thread's scheduler, or null.
  static Scheduler* current();

  Time now() const { return now_; }
  /// Returns true after a `wake` of that address, and false at the deadline. `awaited` is for the
  /// report of a hang.
  bool wait(const void* address, const char* awaited, Time deadline = kNever);
  void wake_one(const void* address);
  void wake_all(const void* address);
  void yield();
  /// May let other threads run. `code` is the address of the instruction that asks.
  void maybe_preempt(const void* code);

  using CreateThread = int (*)(pthread_t*, const pthread_attr_t*, void* (*)(void*), void*);
  int start_thread(CreateThread create, pthread_t* handle, void* (*body)(void*), void* argument);
  void wait_for_end_of(pthread_t handle);

 private:
  struct OneCore;
  struct Thread;

  static void* run_thread(void* thread);
  static void on_thread_exit(void* thread);
  Thread& choose_next();
  [[noreturn]] void abort_with(const char* reason) const;

  static thread_local Thread* this_thread;

  const std::unique_ptr<OneCore> one_core_;
  const Preemption preemption_;
  Random random_;
  Time now_ = kStart;
  std::vector<std::unique_ptr<Thread>> threads_;
  std::vector<Thread*> candidates_;
  pthread_key_t exit_key_ = {};
  uint64_t threads_started_ = 0;
  uint64_t switches_ = 0;
  uint64_t fingerprint_ = 0;
};

}  // namespace tensorcall::test
