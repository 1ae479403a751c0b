#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <stop_token>
#include <thread>

#include <c10/util/FunctionRef.h>

#include <tensorcall/agent/runtime/stats.h>
#include <tensorcall/agent/runtime/task_queue.h>

namespace tensorcall::detail {

/// Runs handlers and continuations, `size` at a time. A task that waits on a future does not count,
/// so threads are added as needed, up to `max_threads`. Each higher tier of the queue may have
/// `size` more.
///
/// Short tasks go faster on one thread than on many that wake each other. So while a backlog is
/// being worked off briskly, one more thread only stands by, and joins in if that stops.
///
/// Any thread may call any method. `mutex_` guards all that is not atomic.
class ThreadPool {
 public:
  /// What a thread does before it sleeps, until the given condition holds or it gives up.
  using Spin = std::function<void(c10::function_ref<bool()>)>;

  /// Says that this thread's task ends with this scope. The thread then wakes no other for the
  /// first task that it submits, since it gets to that sooner itself.
  class LastAct {
   public:
    LastAct();
    LastAct(const LastAct&) = delete;
    LastAct& operator=(const LastAct&) = delete;
    ~LastAct();
  };

  /// `must_hold` is that of the TaskQueue, and is called under the pool's lock.
  ThreadPool(int size, int max_threads, Spin spin, std::function<bool(Rank)> must_hold);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  /// The task must not throw. Once the pool has stopped, it runs on the calling thread.
  void submit(Task task, TaskOrigin origin = {});
  /// Lets the new calls of a caller that was held start again.
  void release(Rank caller);

  /// Interrupts the tasks' waits, runs what is queued and joins the threads. Not for a pool thread.
  void stop();

  /// Starts no task from now on.
  void freeze();
  /// Returns whether a task other than the calling one runs, and does not wait.
  bool is_computing() const;

  bool owns_this_thread() const;
  bool idle() const;
  /// Tasks submitted so far.
  uint64_t submitted() const;
  void add_stats(Stats& stats) const;

 private:
  class Worker;
  using Lock = std::unique_lock<std::mutex>;

  void work(std::list<std::thread>::iterator self);
  bool sleep(Lock& lock);
  void stand_by(Lock& lock);
  /// The lowest tier for which a thread is left, or `kTiers` if no task may start.
  size_t lowest_open_tier() const;
  void on_queue_changed();
  void ensure_searcher();

  const int size_;
  const int max_threads_;
  const Spin spin_;
  std::stop_source stop_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable all_exited_;
  TaskQueue queue_;
  std::atomic<bool> has_queue_ = false;
  std::list<std::thread> threads_;
  std::thread last_exited_;
  uint64_t submitted_ = 0;
  bool stopped_ = false;
  bool frozen_ = false;

  /// Tasks taken that had others behind them, since a thread was last called up or looked.
  int backlog_taken_ = 0;

  // Each thread is in one of these five states.
  bool standing_by_ = false;
  int running_ = 0;
  int waiting_ = 0;
  int sleeping_ = 0;
  int searching_ = 0;  // Awake or about to be, and sure to look at the queue.
  int wakeups_ = 0;    // Granted to sleepers, and not yet taken.
};

}  // namespace tensorcall::detail
