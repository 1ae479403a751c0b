#include <tensorcall/agent/waiting.h>

namespace tensorcall::detail {
namespace {

constexpr int kMaxTaskDepth = 16;

thread_local WaitObserver* innermost_observer = nullptr;
thread_local int task_depth = 0;
// Points into the outermost run_unwound, so that it also works while a thread or program exits.
thread_local std::list<Task>* postponed_tasks = nullptr;

void run_postponed_tasks() {
  while (postponed_tasks != nullptr && !postponed_tasks->empty()) {
    Task task = std::move(postponed_tasks->front());
    postponed_tasks->pop_front();
    task();
  }
}

}  // namespace

WaitObserver::WaitObserver() : outer_(std::exchange(innermost_observer, this)) {}

WaitObserver::~WaitObserver() {
  innermost_observer = outer_;
}

Waiting::Waiting() {
  run_postponed_tasks();
  // A thread that waits also receives, and so completes futures.
  outer_depth_ = std::exchange(task_depth, 0);
  outer_postponed_ = postponed_tasks;
  for (auto* observer = innermost_observer; observer != nullptr; observer = observer->outer_) {
    observer->before_wait();
  }
}

Waiting::~Waiting() {
  for (auto* observer = innermost_observer; observer != nullptr; observer = observer->outer_) {
    observer->after_wait();
  }
  task_depth = outer_depth_;
  postponed_tasks = outer_postponed_;
}

void sleep_on(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
              Deadline deadline) {
  if (deadline == kNoDeadline) {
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
  if (task_depth++ > 0) {
    task();
  } else {
    std::list<Task> postponed;
    postponed_tasks = &postponed;
    task();
    run_postponed_tasks();
    postponed_tasks = nullptr;
  }
  --task_depth;
}

}  // namespace tensorcall::detail
