#include <algorithm>
#include <exception>
#include <utility>

#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/runtime/interruption.h>
#include <tensorcall/agent/runtime/waiting.h>

namespace tensorcall::detail {
namespace {

constexpr int kMaxTaskDepth = 16;
constexpr std::chrono::milliseconds kInterruptionInterval{50};

thread_local InterruptionCheck interruption_check = nullptr;
thread_local Deadline next_interruption_check = {};

thread_local WaitObserver* innermost_observer = nullptr;
thread_local int task_depth = 0;
// Points into the outermost run_unwound, so that it also works while a thread or program exits.
thread_local std::list<Task>* postponed_tasks = nullptr;

/// Runs them all, and then throws what the first to fail threw.
void run_postponed_tasks(std::exception_ptr error = nullptr) {
  while (postponed_tasks != nullptr && !postponed_tasks->empty()) {
    Task task = std::move(postponed_tasks->front());
    postponed_tasks->pop_front();
    try {
      task();
    } catch (...) {
      error = error ? error : std::current_exception();
    }
  }
  if (error) {
    std::rethrow_exception(error);
  }
}

}  // namespace

WaitObserver::WaitObserver() : outer_(std::exchange(innermost_observer, this)) {}

WaitObserver::~WaitObserver() {
  innermost_observer = outer_;
}

Waiting::Waiting(const Wait& wait) {
  run_postponed_tasks();
  // A thread that waits also receives, and so completes futures.
  outer_depth_ = std::exchange(task_depth, 0);
  outer_postponed_ = postponed_tasks;
  try {
    for (auto* observer = innermost_observer; observer != nullptr && !observer->is_inherited();
         observer = observer->outer_) {
      ++observers_told_;
      observer->before_wait(wait);
    }
  } catch (...) {
    end();
    throw;
  }
}

Waiting::~Waiting() {
  end();
}

void Waiting::end() noexcept {
  for (auto* observer = innermost_observer; observers_told_-- > 0; observer = observer->outer_) {
    observer->after_wait();
  }
  task_depth = outer_depth_;
  postponed_tasks = outer_postponed_;
}

InterruptionCheck exchange_interruption_check(InterruptionCheck check) {
  return std::exchange(interruption_check, check);
}

void sleep_on(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
              Deadline deadline) {
  if (interruption_check != nullptr) {
    signal.wait_until(lock, std::min(deadline, next_interruption_check));
    if (const auto now = Clock::now(); now >= next_interruption_check) {
      next_interruption_check = now + kInterruptionInterval;
      lock.unlock();
      const auto relock = c10::make_scope_exit([&] { lock.lock(); });
      interruption_check();
    }
  } else if (deadline == kNoDeadline) {
    signal.wait(lock);
  } else {
    signal.wait_until(lock, deadline);
  }
}

std::stop_token& wait_interrupter() {
  thread_local std::stop_token token;
  return token;
}

void run_unwound(Task task) {
  if (task_depth >= kMaxTaskDepth) {
    postponed_tasks->push_back(std::move(task));
    return;
  }
  const auto leave = c10::make_scope_exit([] { --task_depth; });
  if (task_depth++ > 0) {
    task();
    return;
  }
  std::list<Task> postponed;
  const auto forget = c10::make_scope_exit(
      [outer = std::exchange(postponed_tasks, &postponed)] { postponed_tasks = outer; });
  std::exception_ptr error;
  try {
    task();
  } catch (...) {
    error = std::current_exception();
  }
  run_postponed_tasks(std::move(error));
}

}  // namespace tensorcall::detail
