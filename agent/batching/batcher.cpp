#include <algorithm>
#include <condition_variable>
#include <deque>
#include <iterator>
#include <list>
#include <mutex>
#include <thread>

#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/batcher.h>
#include <tensorcall/agent/batching/stacking.h>
#include <tensorcall/agent/runtime/runtime.h>
#include <tensorcall/agent/runtime/this_call.h>
#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/base/error.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall::detail {

struct BatchedCall {
  Value arguments;
  CallScope scope;
  Modes modes;
  Deadline arrival;
  /// When it has waited long enough for others.
  Deadline due;
  FuturePtr result;
  Fence fence = fence_after(arguments);
};

namespace {

using Batch = std::vector<BatchedCall>;

int64_t checked_batch_size(int64_t max_size) {
  if (max_size < 1) {
    throw UsageError("a batch's max_size must be at least 1, not " + std::to_string(max_size));
  }
  return max_size;
}

Duration checked_batch_delay(Duration max_delay) {
  if (max_delay < Duration::zero()) {
    throw UsageError("a batch's max_delay must not be negative");
  }
  return max_delay;
}

void fail_batch(const Batch& batch, const std::exception_ptr& error) {
  for (const BatchedCall& call : batch) {
    call.result->set_error(error);
  }
}

/// The scope of work that all these calls caused. None of them can cut it short for the others.
CallScope shared_scope(const Batch& batch) {
  const CallScope& first = batch.front().scope;
  CallScope scope;
  scope.agent = first.agent;
  scope.context = first.context;
  scope.deadline = first.deadline;
  for (const BatchedCall& call : batch) {
    scope.deadline = std::max(scope.deadline, call.scope.deadline);
    for (const uint64_t token : call.scope.chain) {
      if (scope.chain.size() < kMaxCallChain && std::ranges::count(scope.chain, token) == 0) {
        scope.chain.push_back(token);
      }
    }
  }
  return scope;
}

/// Each call's, ready for use on this thread.
std::vector<Value> arguments_of(const Batch& batch) {
  std::vector<Value> arguments;
  arguments.reserve(batch.size());
  for (const BatchedCall& call : batch) {
    call.fence.wait();
    arguments.push_back(call.arguments);
  }
  return arguments;
}

}  // namespace

/// While an agent has calls here, one task of its pool, the driver, waits for each batch and runs
/// it. So a graceful stop counts them as work, and any other stop interrupts the wait.
///
/// `mutex_` guards all that is not const. No future is completed under it.
class BatchQueue::Core : public std::enable_shared_from_this<Core> {
 public:
  Core(BatchOptions options, BatchFunction function, Source source)
      : function_(std::move(function)),
        source_(source),
        max_delay_(checked_batch_delay(options.max_delay)),
        max_size_(checked_batch_size(options.max_size)) {}

  FuturePtr add(Value arguments) {
    const std::shared_ptr<Runtime> agent = scope_agent();
    agent->check_running();
    if (source_ == Source::Other) {
      fork_guard_.check("Batcher");
      copy_shared_tensors(arguments);
    }
    auto result = std::make_shared<FutureState>(agent);
    const Deadline now = Clock::now();
    BatchedCall call{std::move(arguments),
                     scope_for(agent),
                     Modes::current(),
                     now,
                     max_delay_ == Duration::zero() ? now : deadline_after(max_delay_),
                     result};

    Lock lock(mutex_);
    auto driver = std::ranges::find(drivers_, agent, &Driver::agent);
    if (driver == drivers_.end()) {
      driver = drivers_.insert(drivers_.end(), {.agent = agent});
      driver->groups.emplace_back().push_back(std::move(call));
      lock.unlock();
      agent->pool().submit([self = shared_from_this(), driver] { self->drive(driver); });
      return result;
    }
    Group& group = group_for(*driver, call);
    group.push_back(std::move(call));
    if (const FuturePtr alarm = is_full(group) ? driver->alarm : nullptr) {
      lock.unlock();
      alarm->set_value({});
    }
    return result;
  }

  void set_max_size(int64_t max_size) {
    fork_guard_.check("Batcher");
    Lock lock(mutex_);
    max_size_ = checked_batch_size(max_size);
    wake_drivers(std::move(lock));
  }

  void close() {
    if (fork_guard_.inherited()) {
      return;
    }
    Lock lock(mutex_);
    closed_ = true;
    // The body may be what destroys its batcher.
    const auto is_out_of_reach = [](const Driver& driver) {
      return driver.in_body == std::thread::id() || driver.in_body == std::this_thread::get_id();
    };
    const bool must_wait = !std::ranges::all_of(drivers_, is_out_of_reach);
    wake_drivers(std::move(lock));
    if (must_wait) {
      const Waiting waiting;
      Lock again(mutex_);
      body_returned_.wait(again, [&] { return std::ranges::all_of(drivers_, is_out_of_reach); });
    }
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  /// Calls that may share a batch, oldest first. Never empty.
  using Group = std::deque<BatchedCall>;

  struct Driver {
    std::shared_ptr<Runtime> agent;
    std::list<Group> groups = {};
    /// What it waits on, if it waits.
    FuturePtr alarm = nullptr;
    /// Its thread, while that runs the body.
    std::thread::id in_body = {};
  };

  /// The caller may change its own tensors as soon as the call has been added.
  void copy_shared_tensors(const Value& arguments) const {
    for (at::Tensor* tensor : function_.argument_tensors(arguments)) {
      if (tensor->defined() && !is_exclusive(*tensor)) {
        *tensor = tensor->clone();
      }
    }
  }

  bool is_full(const Group& group) const { return std::ssize(group) >= max_size_; }

  Group& group_for(Driver& driver, const BatchedCall& call) const {
    const auto found = std::ranges::find_if(driver.groups, [&](const Group& group) {
      const BatchedCall& other = group.front();
      return other.scope.context == call.scope.context && other.modes == call.modes &&
             function_.alike(other.arguments, call.arguments);
    });
    return found != driver.groups.end() ? *found : driver.groups.emplace_back();
  }

  void wake_drivers(Lock lock) {
    std::vector<FuturePtr> alarms;
    for (const Driver& driver : drivers_) {
      if (driver.alarm) {
        alarms.push_back(driver.alarm);
      }
    }
    lock.unlock();
    for (const FuturePtr& alarm : alarms) {
      alarm->set_value({});
    }
  }

  void drive(std::list<Driver>::iterator driver) {
    Lock lock(mutex_);
    while (!driver->groups.empty() && !closed_ && !driver->agent->stopped()) {
      // A full group is ready at once, and among ready ones the oldest call goes first.
      const auto ready_at = [&, now = Clock::now()](const Group& group) {
        const BatchedCall& oldest = group.front();
        return is_full(group) || oldest.due <= now ? oldest.arrival : oldest.due;
      };
      const auto next = std::ranges::min_element(driver->groups, {}, ready_at);
      if (const Deadline when = ready_at(*next); when > Clock::now()) {
        sleep(*driver, lock, when);
        continue;
      }
      const auto end = next->begin() + std::min<int64_t>(std::ssize(*next), max_size_);
      Batch batch(std::make_move_iterator(next->begin()), std::make_move_iterator(end));
      next->erase(next->begin(), end);
      if (next->empty()) {
        driver->groups.erase(next);
      }
      lock.unlock();
      run(*driver, std::move(batch));
      lock.lock();
    }

    const Driver ended = std::move(*driver);
    drivers_.erase(driver);
    const bool closed = closed_;
    lock.unlock();
    for (const Group& group : ended.groups) {
      fail_batch({group.begin(), group.end()}, cancellation(*ended.agent, closed));
    }
  }

  static void sleep(Driver& driver, Lock& lock, Deadline until) {
    const FuturePtr alarm = driver.alarm = std::make_shared<FutureState>(driver.agent);
    lock.unlock();
    try {
      alarm->wait_until(until);
    } catch (const CancelledError&) {  // NOLINT(bugprone-empty-catch): the driver sees the stop.
    }
    lock.lock();
    driver.alarm = nullptr;
  }

  static std::exception_ptr cancellation(const Runtime& agent, bool closed) {
    const std::string& self = agent.name();
    const std::string cause = closed ? "its Batcher was destroyed" : self + " stopped";
    return std::make_exception_ptr(CancelledError("a call's batch did not run: " + cause, self));
  }

  void run(Driver& driver, Batch batch) {
    if (source_ == Source::Handler) {
      std::erase_if(batch, fail_if_abandoned);
    }
    if (batch.empty()) {
      return;
    }
    std::vector<Value> results;
    try {
      const ScopeGuard guard(shared_scope(batch));
      // One task runs many batches, and none may find what the one before has left.
      const auto restore = c10::make_scope_exit([clean = ThreadState()] { clean.install(); });
      batch.front().modes.enter();
      results =
          split_result(function_, run_body(driver, stack_arguments(function_, arguments_of(batch))),
                       batch.size());
    } catch (...) {
      fail_batch(batch, std::current_exception());
      return;
    }
    for (size_t call = 0; call < batch.size(); ++call) {
      batch[call].result->set_value(std::move(results[call]));
    }
  }

  static bool fail_if_abandoned(const BatchedCall& call) {
    if (const ScopeGuard guard(call.scope); !this_call::cancelled()) {
      return false;
    }
    call.result->set_error(std::make_exception_ptr(
        CancelledError("the call was cancelled or timed out before its batch could start")));
    return true;
  }

  Value run_body(Driver& driver, const Value& arguments) {
    {
      const Lock lock(mutex_);
      if (closed_) {
        std::rethrow_exception(cancellation(*driver.agent, true));
      }
      driver.in_body = std::this_thread::get_id();
    }
    const auto leave = c10::make_scope_exit([&] {
      driver.agent->fork_guard().exit_if_inherited();
      const Lock lock(mutex_);
      driver.in_body = {};
      body_returned_.notify_all();
    });
    return function_.run(arguments);
  }

  const BatchFunction function_;
  const Source source_;
  const ForkGuard fork_guard_;
  const Duration max_delay_;

  std::mutex mutex_;
  std::condition_variable body_returned_;
  int64_t max_size_;
  bool closed_ = false;
  std::list<Driver> drivers_;
};

BatchQueue::BatchQueue(BatchOptions options, BatchFunction function, Source source)
    : core_(std::make_shared<Core>(options, std::move(function), source)) {}

BatchQueue::~BatchQueue() {
  core_->close();
}

FuturePtr BatchQueue::add(Value arguments) const {
  return core_->add(std::move(arguments));
}

void BatchQueue::set_max_size(int64_t max_size) const {
  core_->set_max_size(max_size);
}

}  // namespace tensorcall::detail
