#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include <tensorcall/base/system.h>
#include <tensorcall/base/time.h>

namespace tensorcall::detail {

/// A libuv loop on a thread of its own. Tasks and callbacks run there, and must not throw.
///
/// Any thread may `post`, and any other may `finish_tasks` and `stop`. A `Watch` or a `Timer` is
/// made, used and destroyed on the loop, before that stops. Its own callback may destroy it.
class EventLoop {
 public:
  using Task = std::function<void()>;

  /// Calls back while a socket is ready for what is wanted of it, or has failed.
  class Watch {
   public:
    /// The socket must outlive the watch.
    Watch(EventLoop& loop, const Descriptor& socket, Task on_ready);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    /// After a failure of the socket nothing is wanted, until this is called again.
    void want(bool reading, bool writing);

   private:
    struct Handle;
    Handle* handle_;
  };

  class Timer {
   public:
    Timer(EventLoop& loop, Task on_time);
    Timer(const Timer&) = delete;
    Timer& operator=(const Timer&) = delete;
    ~Timer();

    /// Calls back once, after this delay and no earlier one.
    void start(Duration delay);

   private:
    struct Handle;
    Handle* handle_;
  };

  /// Throws a std::system_error if descriptors or threads have run out.
  explicit EventLoop(const char* thread_name);
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop();

  /// Makes the loop poll for a moment before it sleeps again. Only the loop may call this. The
  /// kernel often wakes a sleeper on its waker's core, where the two then take turns.
  void keep_awake();
  /// Tasks run in order. One that is posted after `stop` is dropped.
  void post(Task task);
  /// Returns once the tasks posted so far have run, and those that they have posted.
  void finish_tasks();
  /// Does that, and ends the thread.
  void stop();

 private:
  struct Handles;

  void run_tasks();
  void on_idle();

  std::unique_ptr<Handles> handles_;
  std::thread thread_;
  // These three belong to the loop.
  Deadline awake_until_;
  /// The loop does not poll before this time, because it has found its core taken.
  Deadline crowded_until_;
  bool has_worked_ = false;

  std::mutex mutex_;  // Guards the rest.
  std::vector<Task> tasks_;
  /// These run when no task is left.
  std::vector<Task> when_idle_;
  bool stopped_ = false;
};

}  // namespace tensorcall::detail
