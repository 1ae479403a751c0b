#pragma once

#include <string_view>

#include <tensorcall/base/time.h>
#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// The comment beside a kind says what its events' `amount` is.
enum class TraceKind : uint8_t {
  CallBegin,      // Bytes sent.
  CallEnd,        // Bytes received.
  CallFailed,     // Likewise.
  RequestBegin,   // Bytes received.
  RequestEnd,     // Bytes sent.
  RequestFailed,  // Likewise.
  RequestNamed,
  HandlerBegin,
  HandlerEnd,
  ReplySent,
  TransferSent,      // Bytes.
  TransferReceived,  // Bytes.
  SpanBegin,         // The context.
  SpanEnd,
  Join,
  Loss,
  Gap,   // Events that were dropped here.
  Tick,  // Shows how long an idle or stuck worker lived.
  Stop,
};

/// Takes the events of a trace. Any thread may record, under any lock.
class TraceSink {
 public:
  virtual ~TraceSink() = default;
  virtual void record(TraceKind kind, Clock::time_point time, Rank peer, uint64_t id,
                      uint64_t amount, std::string_view name) = 0;
};

}  // namespace tensorcall::detail
