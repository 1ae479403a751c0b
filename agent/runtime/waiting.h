#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <stop_token>

#include <tensorcall/agent/runtime/task.h>
#include <tensorcall/base/fork_guard.h>
#include <tensorcall/base/time.h>

namespace tensorcall::detail {

class WaitNode;

/// What a thread is about to wait for.
struct Wait {
  /// This is null unless the thread waits for a future.
  WaitNode* future = nullptr;
  /// This is set if the thread cannot go on without the future, unlike in `wait_for`.
  bool is_needed = false;
};

/// Hears when the thread that made it blocks on a future. Observers nest like local variables.
class WaitObserver {
 public:
  WaitObserver();
  WaitObserver(const WaitObserver&) = delete;
  WaitObserver& operator=(const WaitObserver&) = delete;
  virtual ~WaitObserver();

  /// An observer that a forked child has inherited hears nothing.
  bool is_inherited() const { return fork_guard_.inherited(); }

 private:
  friend class Waiting;

  /// Both come to the innermost observer first. `after_wait` also comes if `before_wait` throws.
  virtual void before_wait(const Wait& wait) = 0;
  virtual void after_wait() = 0;

  WaitObserver* outer_;
  ForkGuard fork_guard_;
};

/// Marks a stretch in which this thread waits. No task is postponed past its end, since the wait
/// may be for that task.
class Waiting {
 public:
  explicit Waiting(const Wait& wait = {});
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();

 private:
  void end() noexcept;

  int observers_told_ = 0;
  int outer_depth_ = 0;
  std::list<Task>* outer_postponed_ = nullptr;
};

/// Sleeps until notified or until the deadline, and may wake early. Use this for every timed wait:
/// a standard library that goes through the system clock overflows on `kNoDeadline`, and spins.
void sleep_on(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
              Deadline deadline);

/// Interrupts this thread's waits. Only a pool thread has one.
std::stop_token& wait_interrupter();

/// Runs a task on this thread: at once, or, deep in a chain of such tasks, as soon as the stack has
/// unwound or the thread waits. A chain of any length thus fits the stack. If one throws, the
/// postponed ones still run.
void run_unwound(Task task);

}  // namespace tensorcall::detail
