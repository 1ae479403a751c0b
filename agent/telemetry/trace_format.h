#pragma once

#include <string>

#include <tensorcall/agent/runtime/trace_sink.h>
#include <tensorcall/agent/runtime/worker.h>

// A worker's trace file is `kTraceMagic`, a TraceHeader and any number of TraceEvents, all in the
// wire's encoding. It is only appended to, so one that was cut off is good up to its last event.

namespace tensorcall::detail {

inline constexpr std::string_view kTraceMagic = "tensorcall trace 1\n";
inline constexpr std::string_view kTraceExtension = ".tctrace";

struct TraceHeader {
  std::string job;
  bool dynamic = false;
  Rank id = 0;
  WorkerInfo worker = {};
  /// Equal for workers whose steady clocks are the same one.
  std::string clock = {};
  /// One moment, in nanoseconds of the steady clock and of the wall clock.
  int64_t steady_time = 0;
  int64_t wall_time = 0;
};

struct TraceEvent {
  TraceKind kind = TraceKind::Gap;
  /// The time is in nanoseconds of the steady clock.
  int64_t time = 0;
  uint32_t thread = 0;
  Rank peer = 0;
  /// Together with the peer, it pairs the events of one call, transfer or pass.
  uint64_t id = 0;
  uint64_t amount = 0;
  std::string name = {};
};

}  // namespace tensorcall::detail
