#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include <tensorcall/base/system.h>
#include <tensorcall/base/time.h>
#include <tensorcall/transport/transport.h>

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
/// Handing the loop back and forth costs as much as a small call too. So while threads come to poll
/// in quick succession, the own thread *stands by*: it is not woken for anything, and looks in
/// every 250 microseconds to see whether they still come. It does the same in a flood of messages.
/// A poller that leaves to sleep ends that.
///
/// Watchers, rings, tasks and the tick run "on the loop": one at a time, under `loop_mutex_`.
class Poller {
 public:
  class Watcher {
   public:
    virtual ~Watcher() = default;
    virtual void on_ready(bool readable, bool writable) = 0;
  };

  /// A poller takes only a few messages at a time. It deals with those while they are in its cache,
  /// and malloc keeps no more than a few freed blocks of each size at hand.
  enum class Helping : uint8_t { Few, All };

  /// Input in shared memory, whose writer wakes the loop through a socket only if asked to.
  class RingWatcher {
   public:
    virtual ~RingWatcher() = default;
    /// Takes messages that have come, and withdraws the request to be woken. Returns their number.
    virtual int poll_ring(Helping helping) = 0;
    /// Asks to be woken. Returns false if something has come meanwhile.
    virtual bool request_wakeup() = 0;
  };

  Poller();
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  ~Poller();

  /// Starts the loop's own thread. `tick` returns when it is to run again, and `flush` is the task
  /// that `flush_soon` asks for.
  void start(std::function<Deadline()> tick, std::function<void()> flush);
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

  /// Has the flush run when a thread next comes to poll, or the own thread looks in. Returns false
  /// if that does not stand by, and then the caller must do the flush's work.
  bool flush_soon();

  void begin_polling();
  void poll();
  void end_polling(AfterPolling next);

 private:
  void run(const std::function<Deadline()>& tick);
  void post_flush_if_wanted();
  /// Returns whether something has woken the own thread.
  bool sleep(Deadline until);
  /// This needs the loop's lock.
  void stand_by_if_polled_often();
  /// Ends the standby if it has lost its reason. Returns whether pollers have kept coming.
  bool review_standby(Deadline now);
  void dispatch_sockets();
  /// Polls the rings and runs the posted tasks. Returns the number of messages from the rings.
  int dispatch_memory(Helping helping);
  /// Asks each ring for a wakeup. Returns whether the loop can be left alone until it is woken.
  bool prepare_to_sleep();
  std::vector<std::function<void()>> take_tasks();
  /// Gives the sockets to the pollers if there are any, and otherwise to the own thread.
  void assign_sockets();

  Descriptor events_;
  Descriptor sleep_;
  EventFd wake_signal_;
  /// Unlike `wake_signal_`, this reaches the own thread while pollers have the sockets.
  EventFd own_signal_;

  std::mutex loop_mutex_;
  bool stopped_ = false;
  bool napping_ = false;
  std::vector<RingWatcher*> rings_;  // A forgotten ring leaves a null entry.
  std::atomic<int> busy_sockets_ = 0;
  /// The pollers that have left to work since this time, while the own thread did not stand by.
  unsigned departures_ = 0;
  Deadline departures_since_;

  std::mutex tasks_mutex_;
  std::vector<std::function<void()>> tasks_;
  std::atomic<bool> has_tasks_ = false;

  std::atomic<int> pollers_ = 0;
  std::mutex sockets_mutex_;  // Guards changes to the next one.
  std::atomic<bool> pollers_have_sockets_ = false;

  // A thread changes one of `pollers_` or `wants_flush_` and then reads `stands_by_`, or the other
  // way round. So of two that do, at least one sees the other.
  std::atomic<bool> stands_by_ = false;
  std::atomic<bool> wants_flush_ = false;
  /// This is set before the own thread starts, and so before it can stand by.
  std::function<void()> flush_;
  /// The pollers that have come since the last review. A lost count does no harm.
  std::atomic<unsigned> arrivals_ = 0;
  /// The messages from rings since then.
  std::atomic<unsigned> messages_ = 0;
  /// Only the own thread uses this. It is unset until that has noticed the standby.
  Deadline next_review_ = kNoDeadline;

  std::thread thread_;
};

}  // namespace tensorcall::detail
