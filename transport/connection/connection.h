#pragma once

#include <memory>
#include <span>
#include <stdexcept>
#include <string_view>

#include <tensorcall/base/system.h>
#include <tensorcall/base/time.h>
#include <tensorcall/transport/connection/handshake.h>

namespace tensorcall::detail {

/// A connection has ended, or has carried bytes that its peer never sent. The peer may well live.
class ConnectionBroken : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A socket to a peer, whose bytes are encrypted if the handshake says so. Nothing blocks, and a
/// failure is a ConnectionBroken. Only memory that is not there is a std::system_error.
///
/// Once the handshake is done, one thread at a time may read, and another may write.
class Connection {
 public:
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  /// Goes on with the handshake as far as what has arrived allows, and returns whether it is done.
  /// It also throws what the handshake does.
  bool shake_hands(Handshake& handshake);

  const Descriptor& socket() const { return socket_; }
  const Terms& terms() const { return terms_; }

  /// Returns how much of `room` it has filled, which is 0 if nothing has arrived.
  size_t read(std::span<char> room);
  /// Whether bytes have left the socket and are yet to be read. No poll of the socket shows them.
  bool has_input() const { return !input_.empty() || (tls_ && tls_->has_decrypted_bytes()); }
  /// Two things are due without delay: the peer's first bytes, which never come if only this side
  /// has finished the handshake, and the rest of a record, which never comes if its length was
  /// damaged. A `read` fails after this long, so the reader must look again while bytes are due.
  void limit_waits_to(Duration patience) { patience_ = patience; }
  bool awaits_bytes() const { return deadline_ != kNoDeadline; }

  /// Returns how many bytes it has taken, from the first part on.
  size_t write(std::span<const std::string_view> parts);
  size_t write(std::string_view bytes) { return write(std::span(&bytes, 1)); }
  /// Whether all that `write` has taken is in the socket. If not, write again, even with no bytes,
  /// once the socket has room.
  bool is_flushed() const { return output_.empty(); }

  /// Ends the connection for both sides. Its reader gets what had arrived, and then the failure.
  void shut_down() const;

 private:
  size_t read_encrypted(std::span<char> room);
  size_t read_plain(std::span<char> room);
  size_t receive(std::span<char> room) const;
  size_t send(std::span<const std::string_view> parts) const;
  /// Both return whether they got anywhere: `fill` any bytes, and `flush` to the end.
  bool fill();
  bool flush();

  const Descriptor socket_;
  Terms terms_;
  std::unique_ptr<Tls> tls_;

  // These are the reader's. `input_` is what is left of `buffer_`.
  Bytes buffer_;
  std::string_view input_;
  bool buffer_was_filled_ = false;
  bool has_heard_ = false;
  Duration patience_ = {};
  Deadline deadline_ = kNoDeadline;

  // These are the writer's.
  Bytes output_;
  size_t flushed_ = 0;
};

}  // namespace tensorcall::detail
