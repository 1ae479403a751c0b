#include <cstring>

#include <tensorcall/transport/connection/handshake.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

// This bounds what a stranger can make OpenSSL hold. A real handshake takes a quarter of it.
constexpr size_t kMostHandshakeBytes = 4096;
constexpr uint32_t kMostGreetingBytes = 512;

// In every version, a hello starts with its version, and an answer with its refusal.

struct Hello {
  uint32_t version;
  std::string job;
  Rank dialer;
  Rank acceptor;
  uint32_t purpose;
  uint64_t serial;
  bool encrypt;
  std::string network;
};

struct Answer {
  std::string refusal;
  uint64_t generation;
  bool is_nearby;
};

}  // namespace

std::string describe_encryption_conflict(const std::string& on, const std::string& off) {
  return on + " has encryption on, and " + off +
         " has it off: give all workers the same TENSORCALL_ENCRYPT";
}

Handshake::Handshake(const Credentials& credentials, AsDialer side)
    : credentials_(credentials), serial_(side.serial), terms_{side.peer, side.purpose} {}

Handshake::Handshake(const Credentials& credentials, AsAcceptor side)
    : credentials_(credentials), serial_(side.serial), acceptor_(std::move(side)) {}

bool Handshake::advance(std::string_view& input, Bytes& output) {
  if (state_ == State::Done || (acceptor_ && input.empty())) {
    return state_ == State::Done;  // A silent stranger costs no session.
  }
  const size_t offered = input.size();
  const bool is_done = step(input, output);
  bytes_read_ += offered - input.size();
  if (bytes_read_ > kMostHandshakeBytes) {
    Reader::fail("the handshake is too long");
  }
  return is_done;
}

bool Handshake::step(std::string_view& input, Bytes& output) {
  if (!tls_) {
    tls_ = std::make_unique<Tls>(credentials_.signer,
                                 acceptor_ ? Tls::Role::Server : Tls::Role::Client);
  }
  if (state_ == State::Securing) {
    if (!tls_->shake_hands(input, output)) {
      return false;
    }
    state_ = State::Greeting;
    if (!acceptor_) {
      send(pack(Hello{kWireVersion, credentials_.job, credentials_.rank, terms_.peer,
                      terms_.purpose, serial_, credentials_.encrypt, credentials_.network}),
           output);
    }
  }
  std::optional<Bytes> body = receive(input);
  if (!body) {
    return false;
  }
  if (acceptor_) {
    const std::string refusal = on_hello(std::move(*body));
    send(pack(Answer{refusal, terms_.generation, terms_.is_nearby}), output);
    if (!refusal.empty()) {
      throw HandshakeRefused(refusal);
    }
  } else {
    on_answer(std::move(*body));
  }
  state_ = State::Done;
  return true;
}

void Handshake::send(const Bytes& body, Bytes& output) {
  tls_->encrypt(pack(static_cast<uint32_t>(body.size())) + body, output);
}

// What follows the greeting may be plain, so this must not decrypt a byte beyond it.
std::optional<Bytes> Handshake::receive(std::string_view& input) {
  const auto fill_to = [&](size_t wanted) {
    if (const size_t known = incoming_.size(); known < wanted) {
      incoming_.resize(wanted);
      incoming_.resize(known + tls_->decrypt(input, std::span(incoming_).subspan(known)));
    }
    return incoming_.size() >= wanted;
  };
  uint32_t size = 0;
  if (!fill_to(sizeof size)) {
    return std::nullopt;
  }
  std::memcpy(&size, incoming_.data(), sizeof size);
  if (size > kMostGreetingBytes) {
    Reader::fail("a greeting claims " + std::to_string(size) + " bytes");
  }
  return fill_to(sizeof size + size) ? std::optional(incoming_.substr(sizeof size)) : std::nullopt;
}

std::string Handshake::on_hello(Bytes body) {
  if (const auto version = Reader(Message{{}, body}).read<uint32_t>(); version != kWireVersion) {
    return "protocol version " + std::to_string(version) + " is not version " +
           std::to_string(kWireVersion);
  }
  const auto hello = unpack<Hello>(std::move(body));
  const Rank self = credentials_.rank;
  if (hello.job != credentials_.job) {
    return "the two workers belong to different jobs";
  }
  // This also refuses a worker's own connection, if somebody sends that back to it.
  if (hello.acceptor != self || hello.dialer == self || hello.dialer < 0 ||
      hello.dialer >= credentials_.world_size) {
    return "the hello names the wrong ranks";
  }
  if (hello.encrypt != credentials_.encrypt) {
    return describe_encryption_conflict("one of the two", "the other");
  }
  if (acceptor_->is_dropped && acceptor_->is_dropped(hello.dialer)) {
    return "it has given this worker up";
  }
  terms_ = {hello.dialer, hello.purpose, self < hello.dialer ? serial_ : hello.serial,
            acceptor_->is_local && !hello.network.empty() && hello.network == credentials_.network};
  return {};
}

void Handshake::on_answer(Bytes body) {
  if (const auto refusal = Reader(Message{{}, body}).read<std::string>(); !refusal.empty()) {
    throw HandshakeRefused("it refused the connection: " + printable(refusal));
  }
  const auto answer = unpack<Answer>(std::move(body));
  terms_.generation = answer.generation;
  terms_.is_nearby = answer.is_nearby && !credentials_.network.empty();
}

std::unique_ptr<Tls> Handshake::take_tls() {
  return credentials_.encrypt && !terms_.is_nearby ? std::move(tls_) : nullptr;
}

}  // namespace tensorcall::detail
