// Two ends of a connection shake hands across a wire that the input controls.
//
// An input is a byte of flags, and then for each of the four flights an action and its bytes. With
// `kInsider` one end has the token and sends the rest of the input through TLS, as its greeting.

#include <tensorcall/transport/connection/handshake.h>
#include <tensorcall/wire/pack.h>

#include "target.h"

namespace tensorcall::fuzz {
namespace {

using detail::Bytes;
using detail::Credentials;
using detail::Handshake;
using detail::Tls;

constexpr const char* kToken = "the-token-of-this-job-needs-no-stretching";
constexpr const char* kGuess = "a-guess-at-the-token-that-needs-none-either";
constexpr detail::Rank kDialer = 2;
constexpr int kWorldSize = 4;
constexpr uint8_t kOtherToken = 1;
constexpr uint8_t kOtherJob = 2;
constexpr uint8_t kInsider = 4;
constexpr uint8_t kInsiderAccepts = 8;

enum class Action : uint8_t { Flip, Replace, Reflect, Append };

/// What arrives in place of `sent`. `earlier` is the last thing that the receiver itself sent.
Bytes in_transit(Bytes sent, const Bytes& earlier, Input& input) {
  const auto action = static_cast<Action>(input.byte() % 4);
  const std::string_view bytes = input.take(input.byte() * size_t{4});
  if (action == Action::Replace) {
    return Bytes(bytes);
  }
  if (action == Action::Append) {
    return sent.append(bytes);
  }
  if (action == Action::Reflect) {
    sent = earlier;
  }
  for (size_t i = 0; i < std::min(sent.size(), bytes.size()); ++i) {
    sent[i] = static_cast<char>(sent[i] ^ bytes[i]);
  }
  return sent;
}

struct End {
  Bytes receive(std::string_view stream) {
    Bytes output;
    is_done = handshake.advance(stream, output);
    require(output.find(kToken) == Bytes::npos, "the token is never sent");
    return output;
  }

  Handshake handshake;
  bool is_done = false;
};

void greet_as_insider(End& victim, Tls::Role role, std::string_view greeting) {
  Tls insider(detail::Signer(kToken), role);
  bool has_greeted = false;
  for (Bytes flight = victim.receive({}); !has_greeted;) {
    std::string_view input = flight;
    Bytes output;
    has_greeted = insider.shake_hands(input, output);
    if (has_greeted) {
      insider.encrypt(greeting, output);
    }
    flight = victim.receive(output);
  }
}

Refusal run_hello(std::string_view bytes) {
  Input input(bytes);
  const uint8_t flags = input.byte();
  const bool has_insider = (flags & kInsider) != 0;
  const bool is_stranger = !has_insider && (flags & (kOtherToken | kOtherJob)) != 0;
  const Credentials accepting{"job", 0, kWorldSize, detail::Signer(kToken)};
  const Credentials dialing{
      (flags & kOtherJob) != 0 ? "other" : "job", kDialer, kWorldSize,
      detail::Signer(is_stranger && (flags & kOtherToken) != 0 ? kGuess : kToken)};
  End acceptor{Handshake(accepting, Handshake::AsAcceptor{})};
  End dialer{Handshake(dialing, Handshake::AsDialer{})};

  Refusal refusal = refusal_of([&] {
    if (has_insider) {
      (flags & kInsiderAccepts) != 0 ? greet_as_insider(dialer, Tls::Role::Server, input.rest())
                                     : greet_as_insider(acceptor, Tls::Role::Client, input.rest());
      return;
    }
    Bytes earlier;
    Bytes flight = dialer.receive({});
    for (End* end : {&acceptor, &dialer, &acceptor, &dialer}) {
      Bytes answer = end->receive(in_transit(flight, earlier, input));
      earlier = std::exchange(flight, std::move(answer));
    }
  });

  require(!is_stranger || !(dialer.is_done || acceptor.is_done),
          "each trusts only its own job and token");
  if (const detail::Rank peer = acceptor.handshake.terms().peer; acceptor.is_done) {
    require(has_insider ? peer > 0 && peer < kWorldSize : peer == kDialer,
            "the acceptor learns a true rank");
  }
  if (!refusal) {
    return dialer.is_done || (has_insider && acceptor.is_done) ? Refusal()
                                                               : "the handshake is unfinished";
  }
  // The fuzzer learns the token from this very comparison, and then has it quoted back.
  require(refusal->starts_with("it refused") || refusal->find(kToken) == std::string::npos,
          "no error shows the token");
  require(std::ranges::none_of(*refusal, [](unsigned char c) { return c < 0x20 || c == 0x7f; }),
          "a stranger's text is escaped");
  return refusal;
}

std::string step(Action action, Bytes bytes = {}) {
  bytes.resize((bytes.size() + 3) / 4 * 4);
  return Bytes{static_cast<char>(action), static_cast<char>(bytes.size() / 4)} + bytes;
}

template <class... Fields>
std::string greeting(uint8_t flags, const Fields&... fields) {
  const Bytes body = detail::pack(std::tuple(fields...));
  return static_cast<char>(flags) + detail::pack(static_cast<uint32_t>(body.size())) + body;
}

std::vector<std::string> hello_seeds() {
  const Bytes untouched = step(Action::Flip, Bytes(112, '\0'));
  return {'\0' + untouched + untouched + untouched + untouched,
          greeting(kInsider, detail::kWireVersion, Bytes("job"), kDialer, detail::Rank{0},
                   uint32_t{1}, uint64_t{1}, true, Bytes("a host")),
          greeting(kInsider | kInsiderAccepts, Bytes(), uint64_t{1}, false)};
}

}  // namespace

Target hello_target() {
  return {"hello", run_hello, hello_seeds};
}

}  // namespace tensorcall::fuzz
