#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include <tensorcall/base/time.h>

namespace tensorcall::detail {

/// Decides whether one peer still lives, and when it needs a ping.
///
/// A ping is answered at once, so one exchange in each interval serves both sides, and they need
/// not agree on the timeout. Traffic does not stand in for it: a peer that only sends must hear
/// from this side, and its own ping may be stuck behind its data. The time by which a check is late
/// does not count as silence, so a worker that was itself frozen does not blame its peers.
///
/// Any thread may take notes. One thread at a time calls the rest.
class Heartbeat {
 public:
  enum class Action : uint8_t { None, Ping, GiveUp };

  /// Returns the most time between two checks. The timeout is zero if peers are never given up.
  static Duration interval_for(Duration timeout);
  /// Returns the cause to report when `check` gives a peer up.
  static std::string describe_silence(Duration timeout);

  void note_heard(Deadline now = Clock::now()) { heard_at_.store(now, std::memory_order_relaxed); }
  void note_ping(Deadline now = Clock::now()) { pinged_at_.store(now, std::memory_order_relaxed); }

  /// The first check is due within an interval, and each other by `next_check`.
  Action check(Duration timeout, Deadline now = Clock::now());
  Deadline next_check() const { return next_check_; }

 private:
  std::atomic<Deadline> heard_at_ = Deadline();
  /// When either side last pinged the other.
  std::atomic<Deadline> pinged_at_ = Deadline();

  Deadline heard_before_check_;
  Deadline last_check_;
  Deadline next_check_ = kNoDeadline;
  Clock::duration silence_ = {};
};

}  // namespace tensorcall::detail
