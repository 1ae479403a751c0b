#pragma once

#include <memory>

#include <tensorcall/transport/connection/handshake.h>
#include <tensorcall/transport/process_group/exchange.h>

namespace tensorcall::detail {

/// Blocking transfers with one peer that has shown the token, encrypted if the handshake says so.
///
/// One thread shakes hands. Then one may send, and one may receive.
class SecureExchange {
 public:
  /// Both must outlive this, and it must outlive the transfers that `exchange` keeps.
  SecureExchange(Exchange& exchange, const Credentials& credentials)
      : exchange_(exchange), credentials_(credentials) {}

  void shake_hands();
  /// How much of a large tensor to send at a time. Both sides have the same answer.
  size_t piece_bytes() const;
  void send(std::span<char> data, const Exchange::Owner& owner);
  /// What the peer sends may be shorter than `room`.
  void receive(std::span<char> room, const Exchange::Owner& owner);

 private:
  /// Sends `outgoing_`, whose first bytes are left for its length.
  void send_counted();
  /// Returns what the peer's `send_counted` has sent, which may have this many bytes.
  std::string_view receive_counted(size_t most_bytes);

  Exchange& exchange_;
  const Credentials& credentials_;
  std::unique_ptr<Tls> tls_;
  Bytes outgoing_;
  Bytes incoming_;
};

}  // namespace tensorcall::detail
