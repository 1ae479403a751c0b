#include <tensorcall/agent/runtime/cancellation.h>
#include <tensorcall/agent/runtime/runtime.h>
#include <tensorcall/agent/runtime/this_call.h>
#include <tensorcall/base/error.h>

namespace tensorcall {
namespace detail {

bool Cancellation::cancel() {
  std::unique_lock lock(mutex_);
  const bool had_happened = happened_.exchange(true);
  const auto nested = std::exchange(nested_, {});
  lock.unlock();
  for (const auto& weak : nested) {
    if (const auto call = weak.lock()) {
      call->cancel();
    }
  }
  return !had_happened;
}

void Cancellation::pass_on_to(const std::shared_ptr<WaitNode>& call) {
  if (const std::scoped_lock lock(mutex_); !happened_) {
    std::erase_if(nested_, [](const auto& weak) { return weak.expired(); });
    nested_.push_back(call);
    return;
  }
  call->cancel();
}

}  // namespace detail

bool this_call::cancelled() {
  const detail::CallScope& scope = detail::current_scope();
  return time_left() == Duration::zero() ||
         (scope.cancellation && (scope.cancellation->happened() || scope.agent->stopped()));
}

void this_call::throw_if_cancelled() {
  if (cancelled()) {
    throw CancelledError(time_left() == Duration::zero() ? "the call's deadline has passed"
                                                         : "the call was cancelled");
  }
}

std::optional<Duration> this_call::time_left() {
  const detail::CallScope& scope = detail::current_scope();
  const detail::Deadline deadline = scope.deadline;
  if (scope.cancellation && scope.cancellation->expired()) {
    return Duration::zero();
  }
  if (deadline == detail::kNoDeadline) {
    return std::nullopt;
  }
  return std::max(std::chrono::ceil<Duration>(deadline - detail::Clock::now()), Duration::zero());
}

}  // namespace tensorcall
