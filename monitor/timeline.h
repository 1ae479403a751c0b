#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/monitor/trace_file.h>

namespace tensorcall::detail {

/// A stretch of time on one worker.
struct Slice {
  /// The first three overlap freely, and are spread over as many rows as that takes. The rest nest,
  /// on the thread that they happened on.
  enum class Kind : uint8_t { Call, Request, Transfer, Send, Handler, Backward, Event };

  Kind kind;
  std::string name;
  Rank peer = 0;
  int64_t begin = 0;
  int64_t end = 0;
  /// The thread, or for the first three kinds the row.
  uint32_t track = 0;
  /// Not 0 for the two ends of an arrow, of which the first is a Send.
  uint64_t arrow = 0;
  std::optional<uint64_t> bytes_sent = {};
  std::optional<uint64_t> bytes_received = {};
  std::optional<uint64_t> context = {};
  bool failed = false;
  /// It ends with its worker's trace.
  bool unfinished = false;

  bool is_on_thread() const { return kind >= Kind::Send; }
};

/// The slices of each trace, with an enclosing one before those inside it.
std::vector<std::vector<Slice>> make_timeline(const std::vector<WorkerTrace>& traces);

}  // namespace tensorcall::detail
