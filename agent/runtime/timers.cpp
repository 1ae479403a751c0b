#include <c10/util/thread_name.h>

#include <tensorcall/agent/runtime/timers.h>
#include <tensorcall/agent/runtime/waiting.h>

namespace tensorcall::detail {

Timers::Timers() : thread_([this] { run(); }) {}

Timers::~Timers() {
  stop();
}

Timers::Id Timers::schedule(Deadline when, Task task) {
  const std::scoped_lock lock(mutex_);
  const Id id{when, next_serial_++};
  if (when != kNoDeadline && !stopped_) {
    tasks_.emplace_hint(tasks_.end(), id, std::move(task));
    // Most deadlines are later than the one before, and then the thread sleeps on.
    if (when < sleeping_until_) {
      sleeping_until_ = when;
      changed_.notify_one();
    }
  }
  return id;
}

void Timers::cancel(const Id& id) {
  const std::scoped_lock lock(mutex_);
  tasks_.erase(id);
}

void Timers::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    tasks_.clear();
  }
  changed_.notify_one();
  if (thread_.joinable()) {
    thread_.join();
  }
}

void Timers::run() {
  c10::setThreadName("tensorcall-time");
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    const Deadline now = Clock::now();
    const Deadline first = tasks_.empty() ? kNoDeadline : tasks_.begin()->first.first;
    if (first <= now) {
      Task task = std::move(tasks_.extract(tasks_.begin()).mapped());
      lock.unlock();
      task();
      lock.lock();
    } else {
      // Keeping the time of a cancelled task spares the next one a wake-up.
      sleeping_until_ = sleeping_until_ > now ? std::min(sleeping_until_, first) : first;
      sleep_on(changed_, lock, sleeping_until_);
    }
  }
}

}  // namespace tensorcall::detail
