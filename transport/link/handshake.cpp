#include <tensorcall/base/error.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/handshake.h>

namespace tensorcall::detail {
namespace {

// In every version, a hello starts with its version.
struct Hello {
  uint32_t version;
  std::string job;
  Rank dialer;
  Rank acceptor;
  std::string nonce;
};

struct Challenge {
  std::string nonce;
  Bytes signature;
};

}  // namespace

Handshake::Handshake(const Credentials& credentials, std::optional<Rank> peer)
    : credentials_(credentials),
      state_(peer ? State::AwaitingChallenge : State::AwaitingHello),
      peer_(peer) {
  if (peer) {
    dialer_ = credentials.rank;
    acceptor_ = *peer;
    dialer_nonce_ = random_nonce();
  } else {
    acceptor_ = credentials.rank;
    acceptor_nonce_ = random_nonce();
  }
}

Message Handshake::hello() const {
  return control_message(ControlKind::Hello,
                         Hello{kWireVersion, credentials_.job, dialer_, acceptor_, dialer_nonce_});
}

Message Handshake::refusal(const std::string& reason) {
  return control_message(ControlKind::Refusal, reason);
}

std::optional<Message> Handshake::receive(Message message) {
  if (is_control(message, ControlKind::Refusal)) {
    throw ProtocolError("it refused the connection: " +
                        printable(unpack<std::string>(std::move(message.body))));
  }
  if (is_control(message, ControlKind::Hello) && state_ == State::AwaitingHello) {
    return on_hello(std::move(message.body));
  }
  if (is_control(message, ControlKind::Challenge) && state_ == State::AwaitingChallenge) {
    return on_challenge(std::move(message.body));
  }
  if (is_control(message, ControlKind::Proof) && state_ == State::AwaitingProof) {
    on_proof(std::move(message.body));
    return std::nullopt;
  }
  throw ProtocolError("the connection did not open with a handshake");
}

Message Handshake::on_hello(Bytes body) {
  if (const auto version = Reader(Message{{}, body}).read<uint32_t>(); version != kWireVersion) {
    throw ProtocolError("protocol version " + std::to_string(version) + " is not version " +
                        std::to_string(kWireVersion));
  }
  auto hello = unpack<Hello>(std::move(body));
  if (hello.job != credentials_.job) {
    throw ProtocolError("the two workers belong to different jobs");
  }
  if (hello.acceptor != acceptor_ || hello.dialer == acceptor_ || hello.dialer < 0 ||
      hello.dialer >= credentials_.world_size) {
    throw ProtocolError("the hello names the wrong ranks");
  }
  dialer_ = hello.dialer;
  dialer_nonce_ = std::move(hello.nonce);
  state_ = State::AwaitingProof;
  return control_message(ControlKind::Challenge,
                         Challenge{acceptor_nonce_, credentials_.signer.sign(statement("accept"))});
}

Message Handshake::on_challenge(Bytes body) {
  auto challenge = unpack<Challenge>(std::move(body));
  acceptor_nonce_ = std::move(challenge.nonce);
  if (!credentials_.signer.verify(statement("accept"), challenge.signature)) {
    throw ProtocolError("the two workers have different tokens");
  }
  state_ = State::Done;
  return control_message(ControlKind::Proof, credentials_.signer.sign(statement("dial")));
}

void Handshake::on_proof(Bytes body) {
  if (!credentials_.signer.verify(statement("dial"), unpack<Bytes>(std::move(body)))) {
    throw ProtocolError("the two workers have different tokens");
  }
  peer_ = dialer_;
  state_ = State::Done;
}

// The role keeps one side's signature from being replayed as the other's.
Bytes Handshake::statement(const std::string& role) const {
  return pack(
      std::tuple(role, credentials_.job, dialer_, acceptor_, dialer_nonce_, acceptor_nonce_));
}

}  // namespace tensorcall::detail
