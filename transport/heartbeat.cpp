#include <algorithm>
#include <utility>

#include <tensorcall/transport/heartbeat.h>

namespace tensorcall::detail {

Duration Heartbeat::interval_for(Duration timeout) {
  constexpr Duration kLongest = std::chrono::milliseconds(1500);
  // An outage can begin just before a ping, so this much of the timeout is lost for outlasting it.
  return timeout == Duration::zero() ? kLongest : std::min(timeout / 20 * 3, kLongest);
}

std::string Heartbeat::describe_silence(Duration timeout) {
  return "it answered no heartbeat for " + to_text(timeout);
}

Heartbeat::Action Heartbeat::check(Duration timeout, Deadline now) {
  const Clock::duration interval = interval_for(timeout);
  const Clock::duration step = interval / 3;
  const Deadline heard_at = heard_at_.load(std::memory_order_relaxed);
  const bool was_heard = std::exchange(heard_before_check_, heard_at) != heard_at;
  const Clock::duration waited = std::clamp(now - std::max(heard_at, last_check_), {},
                                            std::min(next_check_ - last_check_, interval));
  silence_ = was_heard ? waited : silence_ + waited;
  last_check_ = now;

  // A ping may go a step early, so that one wake-up serves many peers.
  const Deadline pinged_at = pinged_at_.load(std::memory_order_relaxed);
  const bool is_due = now - pinged_at >= interval - step;
  if (is_due) {
    note_ping(now);
  }
  next_check_ = (is_due ? now : pinged_at) + interval;
  if (timeout == Duration::zero()) {
    return is_due && was_heard ? Action::Ping : Action::None;
  }
  if (silence_ >= timeout) {
    return Action::GiveUp;
  }
  if (silence_ > interval) {  // The owner looks at a stalled connection just as often.
    next_check_ = now + std::min<Clock::duration>(step, timeout - silence_);
  }
  return is_due ? Action::Ping : Action::None;
}

}  // namespace tensorcall::detail
