#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include <tensorcall/agent/runtime/task.h>
#include <tensorcall/base/time.h>

namespace tensorcall::detail {

/// Runs tasks at their deadlines, on one thread. They must not block, throw or run a user's code.
/// Any thread may call any method, and may hold a lock that the tasks take.
class Timers {
 public:
  using Id = std::pair<Deadline, uint64_t>;

  Timers();
  Timers(const Timers&) = delete;
  Timers& operator=(const Timers&) = delete;
  ~Timers();

  Id schedule(Deadline when, Task task);
  /// The task may be running already.
  void cancel(const Id& id);
  /// No task runs once this returns.
  void stop();

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Id, Task> tasks_;
  Deadline sleeping_until_ = kNoDeadline;
  uint64_t next_serial_ = 0;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace tensorcall::detail
