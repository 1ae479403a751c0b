#pragma once

#include <cstdint>

#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

/// The messages that two transports exchange over a link, which no service sees.
enum class ControlKind : uint8_t {
  /// It is the first frame on each connection. Its id says how many bytes of the link have come.
  Resume,
  /// Its id says the same, so that the peer can free them.
  Acknowledgment,
  /// The ring needs a look.
  Wake,
  PipeOpen,
  /// It holds the place in its lane of a message that travels outside the link.
  Placeholder,
  RingOffer,
  RingAnswer,
  Ping,
  Pong,
  ReadOffer,
  ReadDone,
  ReadRefused,
  ChannelQuestion,
  ChannelAnswer,
  /// Its body is a manifest, whose bulk follows it on the socket.
  Bulk,
};

template <class T>
Message control_message(ControlKind kind, const T& content, uint64_t id = 0) {
  return {make_header(ServiceId::Transport, kind, id), pack(content)};
}

inline bool is_control(const Message& message, ControlKind kind) {
  return message.header.service == ServiceId::Transport &&
         static_cast<ControlKind>(message.header.kind) == kind;
}

}  // namespace tensorcall::detail
