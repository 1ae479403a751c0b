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
/// timeout. One that only talks gets a pong unasked, because its ping may be stuck behind its data.
///
/// Any thread may note traffic. One thread at a time calls `tick`.
class Pulse {
 public:
  enum class Action : uint8_t { Rest, Ping, Pong, GiveUp };

  /// How often to call `tick` for a timeout, which is zero if peers are never given up.
  static Duration interval_for(Duration timeout);
  /// The cause of a loss that `tick` has found.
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
