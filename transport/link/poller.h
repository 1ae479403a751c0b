#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include <tensorcall/base/system.h>
#include <tensorcall/base/time.h>

namespace tensorcall::detail {

/// An event loop that has a thread of its own, and that any idle thread can run in its place.
///
/// Waking a thread costs more than a whole small call. So a thread that would only wait polls the
/// loop itself, and meanwhile the loop's own thread is not woken. Rings and tasks are polled in
/// memory. Sockets are in one epoll set, and the own thread sleeps on a second that holds the first
/// only while nobody polls it.
///
/// While messages come in bursts, the own thread does not ask to be woken for each. It sleeps for
/// 50 microseconds at a time, and takes what has gathered.
///
/// Watchers, rings, tasks and the tick run "on the loop": one at a time, under `loop_mutex_`.
class Poller {
 public:
  class Watcher {
   public:
    virtual ~Watcher() = default;
    virtual void on_ready(bool readable, bool writable) = 0;
  };

  /// Input in shared memory, whose writer wakes the loop through a socket only if asked to.
  class RingWatcher {
   public:
    virtual ~RingWatcher() = default;
    /// Takes what has come, and withdraws the request to be woken. Returns the number of messages.
    virtual int poll_ring() = 0;
    /// Asks to be woken. Returns false if something has come meanwhile.
    virtual bool request_wakeup() = 0;
  };

  Poller();
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  ~Poller();

  /// Starts the loop's own thread.
  void start(Duration interval, std::function<void()> tick);
  /// Nothing runs on the loop once this returns.
  void stop();

  /// A watcher can still be called after `forget`, until the tasks posted by then have run.
  void watch(const Descriptor& fd, Watcher& watcher);
  void watch_writes(const Descriptor& fd, Watcher& watcher, bool wanted);
  void forget(const Descriptor& fd);

  // These three run on the loop. A ring that is not watched must have requested a wakeup.
  void watch(RingWatcher& ring) { rings_.push_back(&ring); }
  void forget(RingWatcher& ring);
  /// Counts the sockets that carry messages. With none, polling makes no system call.
  void count_busy_sockets(int change) { busy_sockets_ += change; }

  void post(std::function<void()> task);
  /// Frees the tasks that never ran, and what they hold. Call it after `stop`.
  void discard_tasks() { take_tasks(); }

  void begin_polling();
  void poll();
  void end_polling();

 private:
  void run(Duration interval, const std::function<void()>& tick);
  void dispatch_sockets();
  /// Polls the rings and runs the posted tasks. Returns the number of messages from the rings.
  int dispatch_memory();
  /// Asks each ring for a wakeup. Returns whether the loop can be left alone until it is woken.
  bool prepare_to_sleep();
  std::vector<std::function<void()>> take_tasks();
  void hand_sockets_to_pollers(bool wanted);

  Descriptor events_;
  Descriptor sleep_;
  EventFd wake_signal_;
  EventFd stop_signal_;

  std::mutex loop_mutex_;
  bool stopped_ = false;
  bool napping_ = false;
  std::vector<RingWatcher*> rings_;  // A forgotten ring leaves a null entry.
  std::atomic<int> busy_sockets_ = 0;

  std::mutex tasks_mutex_;
  std::vector<std::function<void()>> tasks_;
  std::atomic<bool> has_tasks_ = false;

  std::mutex pollers_mutex_;  // Guards changes to these two.
  std::atomic<int> pollers_ = 0;
  std::atomic<bool> pollers_have_sockets_ = false;

  std::thread thread_;
};

}  // namespace tensorcall::detail
