#pragma once

#include <optional>
#include <string>

#include <tensorcall/base/auth.h>
#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// Who this worker is, as far as a handshake cares.
struct Credentials {
  std::string job;
  Rank rank;
  /// Peers have ranks below this.
  int world_size;
  Signer signer;
};

/// The opening of a control link, as a state machine. Each side proves that it has the token by
/// signing a nonce of the other's:
///
///     dialer                          acceptor
///     Hello(version, job, nonce)  ->
///                                 <-  Challenge(nonce, signature), or Refusal(reason)
///     Proof(signature)            ->
class Handshake {
 public:
  static constexpr size_t kMaxBodyBytes = 512;

  /// This side dials if a peer is given, and otherwise accepts.
  Handshake(const Credentials& credentials, std::optional<Rank> peer);

  /// Returns the dialer's first message.
  Message hello() const;
  /// Takes the other side's message and returns the answer, if one is due. A ProtocolError says why
  /// the link must be refused.
  std::optional<Message> receive(Message message);
  static Message refusal(const std::string& reason);

  bool done() const { return state_ == State::Done; }
  /// A dialer knows its peer from the start, and an acceptor once the handshake is done.
  std::optional<Rank> peer() const { return peer_; }

 private:
  enum class State : uint8_t { AwaitingHello, AwaitingChallenge, AwaitingProof, Done };

  Message on_hello(Bytes body);
  Message on_challenge(Bytes body);
  void on_proof(Bytes body);
  Bytes statement(const std::string& role) const;

  const Credentials& credentials_;
  State state_;
  std::optional<Rank> peer_;
  Rank dialer_ = 0;
  Rank acceptor_ = 0;
  std::string dialer_nonce_;
  std::string acceptor_nonce_;
};

}  // namespace tensorcall::detail
