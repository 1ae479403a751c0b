#include <algorithm>
#include <system_error>

#include <c10/util/thread_name.h>

#include <tensorcall/agent/runtime/thread_pool.h>
#include <tensorcall/agent/runtime/thread_state.h>
#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/base/time.h>
#include <tensorcall/wire/blas_workspace.h>

namespace tensorcall::detail {
namespace {

// How long a thread stays once it has found the pool over its size. Tasks do not extend this,
// because sleepers are woken in turn, so a trickle of them would keep every thread alive.
constexpr std::chrono::seconds kSpareThreadLife{2};

constexpr std::chrono::microseconds kStandbyTime{100};
// In less time than a thread takes to wake, and then in each such stretch.
constexpr int kBriskAtFirst = 2;
constexpr int kBrisk = 16;

thread_local const ThreadPool* pool_of_this_thread = nullptr;
thread_local Deadline spare_until = kNoDeadline;
thread_local bool takes_next_task = false;

}  // namespace

ThreadPool::LastAct::LastAct() {
  takes_next_task = true;
}

ThreadPool::LastAct::~LastAct() {
  takes_next_task = false;
}

/// Hands a thread's place to another while its task waits.
class ThreadPool::Worker final : public WaitObserver {
 public:
  explicit Worker(ThreadPool& pool) : pool_(pool) {}

 private:
  void before_wait(const Wait& /*wait*/) override {
    takes_next_task = false;
    release_spare_blas_workspaces();
    const Lock lock(pool_.mutex_);
    --pool_.running_;
    ++pool_.waiting_;
    pool_.ensure_searcher();
  }

  // It goes on even if that makes too many for a moment: it may hold a lock that the others want.
  void after_wait() override {
    const Lock lock(pool_.mutex_);
    --pool_.waiting_;
    ++pool_.running_;
  }

  ThreadPool& pool_;
};

ThreadPool::ThreadPool(int size, int max_threads, Spin spin, std::function<bool(Rank)> must_hold)
    : size_(size),
      max_threads_(max_threads),
      spin_(std::move(spin)),
      queue_(std::move(must_hold)) {}

ThreadPool::~ThreadPool() {
  stop();
}

void ThreadPool::submit(Task task, TaskOrigin origin) {
  if (const Lock lock(mutex_); !stopped_) {
    ++submitted_;
    queue_.push(origin, std::move(task));
    if (!owns_this_thread() || !std::exchange(takes_next_task, false)) {
      on_queue_changed();
    }
    return;
  }
  run_unwound(std::move(task));
}

void ThreadPool::release(Rank caller) {
  const Lock lock(mutex_);
  queue_.release(caller);
  on_queue_changed();
}

void ThreadPool::on_queue_changed() {
  has_queue_.store(queue_.has_ready(0), std::memory_order_relaxed);
  ensure_searcher();
}

size_t ThreadPool::lowest_open_tier() const {
  if (running_ >= size_ || frozen_) {
    return TaskQueue::kTiers;
  }
  const int beyond = running_ + waiting_ - max_threads_;
  return beyond < 0 ? 0 : std::min<size_t>(1 + beyond / size_, TaskQueue::kTiers);
}

// One searcher is enough: when it takes a task, it calls up the next.
void ThreadPool::ensure_searcher() {
  if (searching_ > 0 || !queue_.has_ready(lowest_open_tier()) || (standing_by_ && running_ > 0)) {
    return;
  }
  backlog_taken_ = 0;
  if (sleeping_ > 0) {
    --sleeping_;
    ++searching_;
    ++wakeups_;
    wake_.notify_one();
  } else {
    const auto slot = threads_.emplace(threads_.end());
    try {
      *slot = std::thread([this, slot] { work(slot); });
      ++searching_;
    } catch (const std::system_error&) {
      threads_.erase(slot);  // The system's limit acts like our own: the task stays queued.
    }
  }
}

void ThreadPool::work(std::list<std::thread>::iterator self) {
  c10::setThreadName("tensorcall-pool");
  pool_of_this_thread = this;
  wait_interrupter() = stop_.get_token();
  const Worker worker(*this);
  const ForkGuard fork_guard;
  TaskThreadState state;

  Lock lock(mutex_);
  bool may_spin = false;
  while (true) {
    if (auto taken = queue_.take(lowest_open_tier())) {
      backlog_taken_ = std::min(backlog_taken_ + (queue_.has_ready(0) ? 1 : 0), kBrisk);
      --searching_;
      ++running_;
      on_queue_changed();
      lock.unlock();
      state.before_task();
      taken->task();
      fork_guard.exit_if_inherited();
      state.after_task();
      release_spare_blas_workspaces();
      lock.lock();
      queue_.finish(*taken->line);
      --running_;
      ++searching_;
      may_spin = true;
    } else if (std::exchange(may_spin, false) && !queue_.has_ready(0) && searching_ == 1) {
      has_queue_.store(false, std::memory_order_relaxed);
      lock.unlock();
      spin_([this] { return has_queue_.load(std::memory_order_relaxed); });
      lock.lock();
    } else if (sleep(lock)) {
      stand_by(lock);
    } else {
      break;
    }
  }

  // Each thread that exits joins the one before, so that at most one is left to join.
  std::thread previous = std::exchange(last_exited_, std::move(*self));
  threads_.erase(self);
  all_exited_.notify_all();
  lock.unlock();
  if (previous.joinable()) {
    previous.join();
  }
}

void ThreadPool::stand_by(Lock& lock) {
  // Whatever is queued, a thread that runs or searches gets to it, or this one does after its nap.
  for (int brisk = kBriskAtFirst;
       !standing_by_ && backlog_taken_ >= brisk && running_ + searching_ > 1; brisk = kBrisk) {
    backlog_taken_ = 0;
    --searching_;
    standing_by_ = true;
    lock.unlock();
    std::this_thread::sleep_for(kStandbyTime);
    lock.lock();
    standing_by_ = false;
    ++searching_;
  }
}

/// Returns true as a searcher, or false if the thread is to exit.
bool ThreadPool::sleep(Lock& lock) {
  --searching_;
  ++sleeping_;
  const auto is_called = [this] { return wakeups_ > 0 || stop_.stop_requested(); };
  while (!is_called()) {
    if (std::ssize(threads_) <= size_) {
      spare_until = kNoDeadline;
      wake_.wait(lock);
    } else if (spare_until == kNoDeadline) {
      spare_until = Clock::now() + kSpareThreadLife;
    } else if (!wake_.wait_until(lock, spare_until, is_called) && std::ssize(threads_) > size_) {
      break;
    }
  }
  if (wakeups_ == 0) {
    --sleeping_;
    return false;
  }
  --wakeups_;
  return true;
}

void ThreadPool::stop() {
  stop_.request_stop();
  Lock lock(mutex_);
  wake_.notify_all();
  all_exited_.wait(lock, [this] { return threads_.empty(); });
  stopped_ = true;
  std::thread last = std::move(last_exited_);
  auto stranded = queue_.take_all();  // Only if the system refused every thread.
  lock.unlock();
  if (last.joinable()) {
    last.join();
  }
  for (Task& task : stranded) {
    task();
  }
}

void ThreadPool::freeze() {
  const Lock lock(mutex_);
  frozen_ = true;
}

bool ThreadPool::is_computing() const {
  const Lock lock(mutex_);
  return running_ > (owns_this_thread() ? 1 : 0);
}

bool ThreadPool::owns_this_thread() const {
  return pool_of_this_thread == this;
}

bool ThreadPool::idle() const {
  const Lock lock(mutex_);
  return queue_.size() == 0 && running_ + waiting_ == 0;
}

uint64_t ThreadPool::submitted() const {
  const Lock lock(mutex_);
  return submitted_;
}

void ThreadPool::add_stats(Stats& stats) const {
  const Lock lock(mutex_);
  stats.num_worker_threads = size_;
  stats.live_threads = static_cast<int>(threads_.size());
  stats.busy_threads = running_;
  stats.queued_tasks = queue_.size();
}

}  // namespace tensorcall::detail
