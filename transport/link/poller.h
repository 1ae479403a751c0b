#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include <tensorcall/base/socket.h>
#include <tensorcall/base/time.h>

namespace tensorcall::detail {

/// An event loop that any thread can take a turn at.
///
/// Waking a thread costs more than a whole small call. So a thread that would only wait polls the
/// loop itself, and meanwhile the loop's own thread is not woken. Rings and tasks are polled in
/// memory. Sockets are in one epoll set, and the own thread sleeps on a second that holds the first
/// only while nobody polls it.
///
/// While messages come in bursts, the own thread does not ask to be woken for each. It naps, and
/// takes what has gathered.
///
/// Watchers, rings, posted tasks and the tick run "on the loop": one at a time, under `turn_`.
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
    virtual bool rest_ring() = 0;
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

  // On the loop. A ring that is not watched must be at rest.
  void watch(RingWatcher& ring) { rings_.push_back(&ring); }
  void forget(RingWatcher& ring);
  /// Counts the sockets that carry messages. With none, polling makes no system call.
  void count_busy_sockets(int change) { busy_sockets_ += change; }

  void post(std::function<void()> task);
  /// After `stop`: frees what the tasks that never ran hold.
  void discard_tasks() { take_tasks(); }

  void begin_polling();
  void poll();
  void end_polling();

 private:
  void run(Duration interval, const std::function<void()>& tick);
  void dispatch_sockets();
  /// Returns the number of messages.
  int dispatch_memory();
  /// Returns whether the loop can be left until it is woken.
  bool rest();
  std::vector<std::function<void()>> take_tasks();
  void hand_sockets_to_pollers(bool wanted);

  Descriptor events_;
  Descriptor sleep_;
  Alarm wake_signal_;
  Alarm stop_signal_;

  std::mutex turn_;
  bool stopped_ = false;
  bool napping_ = false;
  std::vector<RingWatcher*> rings_;  // Null where one was forgotten.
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
