#pragma once

#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include <tensorcall/transport/socket.h>

namespace tensorcall::detail {

/// An event loop that any thread can take a turn at.
///
/// Waking a thread costs more than a whole small call. So a thread that would only wait polls the
/// loop itself, and meanwhile the loop's own thread is not woken at all. For that the descriptors
/// are in one epoll set, and the own thread sleeps on a second that holds the first only while
/// nobody polls.
///
/// Watchers, posted tasks and the tick run "on the loop": one at a time, under `turn_`.
class Poller {
 public:
  class Watcher {
   public:
    virtual ~Watcher() = default;
    virtual void on_ready(bool readable, bool writable) = 0;
  };

  Poller();
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  ~Poller();

  /// Starts the loop's own thread. `tick` runs about once a second.
  void start(std::function<void()> tick);
  /// Nothing runs on the loop once this returns.
  void stop();

  /// A watcher can still be called after `forget`, until the tasks posted by then have run.
  void watch(const Descriptor& fd, Watcher& watcher);
  void watch_writes(const Descriptor& fd, Watcher& watcher, bool wanted);
  void forget(const Descriptor& fd);

  void post(std::function<void()> task);
  /// After `stop`: frees what the tasks that never ran hold.
  void discard_tasks() { take_tasks(); }

  void begin_polling();
  void poll();
  void end_polling();

 private:
  void run(const std::function<void()>& tick);
  void dispatch();
  std::vector<std::function<void()>> take_tasks();
  void wake_own_thread_on_events(bool wanted);

  Descriptor events_;
  Descriptor sleep_;
  Descriptor tasks_signal_;
  Descriptor stop_signal_;

  std::mutex turn_;
  bool stopped_ = false;

  std::mutex tasks_mutex_;
  std::vector<std::function<void()>> tasks_;

  std::mutex pollers_mutex_;
  int pollers_ = 0;

  std::thread thread_;
};

}  // namespace tensorcall::detail
