#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include <tensorcall/base/time.h>

namespace tensorcall::detail {

/// Decides whether one peer still lives, and when it needs a heartbeat.
///
/// Silence is counted in ticks and not by the clock, so a worker that was itself frozen does not
/// blame its peers. A silent peer is pinged and answers at once, so the two need not agree on the
/// timeout. A peer that only sends gets a pong unasked, as its ping may be stuck behind its data.
///
/// Any thread may note traffic. One thread at a time calls `tick`.
class Heartbeat {
 public:
  enum class Action : uint8_t { None, Ping, Pong, GiveUp };

  /// Returns how often to call `tick`. The timeout is zero if peers are never given up.
  static Duration interval_for(Duration timeout);
  /// Returns the cause to report when `tick` gives a peer up.
  static std::string describe_silence(Duration timeout);

  void note_heard() { heard_.store(true, std::memory_order_relaxed); }
  void note_sent() { sent_.store(true, std::memory_order_relaxed); }
  Action tick(Duration timeout);

 private:
  std::atomic<bool> heard_ = false;
  std::atomic<bool> sent_ = false;
  int64_t silent_ticks_ = 0;
};

}  // namespace tensorcall::detail
