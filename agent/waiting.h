#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <stop_token>

#include <tensorcall/agent/task.h>
#include <tensorcall/transport/time.h>

namespace tensorcall::detail {

/// Hears when the thread that made it blocks on a future. Observers nest like local variables.
class WaitObserver {
 public:
  WaitObserver();
  WaitObserver(const WaitObserver&) = delete;
  WaitObserver& operator=(const WaitObserver&) = delete;
  virtual ~WaitObserver();

 private:
  friend class Waiting;

  /// Both come to the innermost observer first.
  virtual void before_wait() = 0;
  virtual void after_wait() = 0;

  WaitObserver* outer_;
};

/// Marks a stretch in which this thread waits. No task is postponed past its end, since the wait
/// may be for that task.
class Waiting {
 public:
  Waiting();
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();

 private:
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
/// unwound or the thread waits. A chain of any length thus fits the stack.
void run_unwound(Task task);

}  // namespace tensorcall::detail
