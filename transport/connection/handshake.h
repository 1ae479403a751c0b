#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/connection/tls.h>

namespace tensorcall::detail {

/// Who this worker is, as far as a handshake cares.
struct Credentials {
  std::string job;
  Rank rank;
  /// Peers have ranks below this.
  int world_size;
  Signer signer;
  bool encrypt = true;
  /// The worker's `network_identity()`. It is empty if the worker takes no same-host shortcuts.
  std::string network = {};
};

/// What the two sides of a connection have agreed on.
struct Terms {
  Rank peer = 0;
  /// What the dialer wants the connection for.
  uint32_t purpose = 0;
  /// Of two connections between the same workers, both keep the one with the higher generation.
  uint64_t generation = 0;
  /// Whether the two share a host, and both take shortcuts there.
  bool is_nearby = false;
};

/// A holder of the token has said no, so another attempt would fail too.
class HandshakeRefused : public ProtocolError {
 public:
  using ProtocolError::ProtocolError;
};

/// Returns what to say of two workers, of which only the first encrypts.
std::string describe_encryption_conflict(const std::string& on, const std::string& off);

/// The opening of every connection, as a state machine that takes and returns bytes.
///
///     dialer                                     acceptor
///                     <- TLS 1.3 handshake ->
///     Hello(version, job, ranks, purpose)  ->
///                                          <-    Answer(terms, or why not)
///
/// TLS proves the token even where nothing is to be encrypted. The session then ends there, and the
/// bytes that follow are plain.
class Handshake {
 public:
  // Each side numbers its handshakes in rising order, and the lower rank's serial is the
  // generation.

  struct AsDialer {
    Rank peer = 0;
    uint32_t purpose = 0;
    uint64_t serial = 0;
  };
  struct AsAcceptor {
    uint64_t serial = 0;
    /// Whether the connection may have come from this host. Cloned hosts have the same identity.
    bool is_local = true;
    /// This says whether a peer has been given up, if any can be.
    std::function<bool(Rank)> is_dropped = {};
  };

  /// `credentials` must outlive the handshake.
  Handshake(const Credentials& credentials, AsDialer side);
  Handshake(const Credentials& credentials, AsAcceptor side);

  /// Consumes what belongs to the handshake from `input`, appends what is to be sent to `output`,
  /// and returns whether the handshake is done. A failure is a ProtocolError, and `output` then
  /// tells the other side of it.
  bool advance(std::string_view& input, Bytes& output);

  /// Whether the other side has begun to show that it has the token.
  bool has_seen_key() const { return tls_ && tls_->has_seen_key(); }

  // These two are for a handshake that is done.
  const Terms& terms() const { return terms_; }
  /// Returns the session that encrypts what follows, or null if that is plain.
  std::unique_ptr<Tls> take_tls();

 private:
  enum class State : uint8_t { Securing, Greeting, Done };

  bool step(std::string_view& input, Bytes& output);
  std::optional<Bytes> receive(std::string_view& input);
  void send(const Bytes& body, Bytes& output);
  /// Returns why the dialer is refused, or nothing if it is welcome.
  std::string on_hello(Bytes body);
  void on_answer(Bytes body);

  const Credentials& credentials_;
  const uint64_t serial_;
  /// This is unset on the dialer.
  const std::optional<AsAcceptor> acceptor_;
  State state_ = State::Securing;
  std::unique_ptr<Tls> tls_;
  size_t bytes_read_ = 0;
  Bytes incoming_;
  Terms terms_;
};

}  // namespace tensorcall::detail
