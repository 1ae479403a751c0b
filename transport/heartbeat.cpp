#include <algorithm>

#include <tensorcall/transport/heartbeat.h>

namespace tensorcall::detail {

Duration Heartbeat::interval_for(Duration timeout) {
  constexpr Duration kLongest = std::chrono::seconds(1);
  // A quiet peer is pinged after up to three ticks, and that time is lost for outlasting an outage.
  return timeout == Duration::zero() ? kLongest : std::min(timeout / 20, kLongest);
}

std::string Heartbeat::describe_silence(Duration timeout) {
  return "it answered no heartbeat for " + to_text(timeout);
}

Heartbeat::Action Heartbeat::tick(Duration timeout) {
  const bool sent = sent_.exchange(false, std::memory_order_relaxed);
  if (heard_.exchange(false, std::memory_order_relaxed)) {
    silent_ticks_ = 0;
    return sent ? Action::None : Action::Pong;
  }
  if (timeout == Duration::zero() || ++silent_ticks_ < 2) {
    return Action::None;
  }
  // The silence began up to one tick before the first that was counted.
  return (silent_ticks_ + 1) * interval_for(timeout) >= timeout ? Action::GiveUp : Action::Ping;
}

}  // namespace tensorcall::detail
