#pragma once

#include <cstdint>

#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

/// The messages that two TensorPipe transports exchange among themselves.
enum class ControlKind : uint8_t {
  Hello,
  Refusal,
  Challenge,
  Proof,
  PipeRequest,
  PipeOffer,
  /// Holds the place in its lane of a message that goes through the pipe.
  Placeholder,
  RingOffer,
  RingAnswer,
  Ping,
  Pong,
  Loan,
  LoanReturned,
  ChannelQuestion,
  ChannelAnswer,
};

template <class T>
Message control_message(ControlKind kind, const T& content, uint64_t id = 0) {
  return {make_header(ServiceId::Transport, kind, id), pack(content)};
}

}  // namespace tensorcall::detail
