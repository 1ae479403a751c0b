// Two ends of a control link shake hands across a wire that the input controls.
//
// An input is a byte of flags, and then for each of the three messages an action and its bytes.

#include <tensorcall/transport/link/handshake.h>
#include <tensorcall/wire/frame.h>

#include "target.h"

namespace tensorcall::fuzz {
namespace {

using detail::Bytes;
using detail::Credentials;
using detail::Handshake;
using detail::Message;

constexpr const char* kToken = "the-token-of-this-job";
constexpr detail::Rank kDialer = 2;
constexpr uint8_t kOtherToken = 1;
constexpr uint8_t kOtherJob = 2;

enum class Action : uint8_t { Flip, Replace, Reflect, Append };

Bytes framed(const Message& message) {
  Bytes stream;
  detail::append_frame(stream, message);
  return stream;
}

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

/// One end, which reads its stream as a link does until the handshake is done.
struct End {
  Bytes receive(std::string_view stream) {
    Bytes answers;
    while (!stream.empty() && !handshake.done()) {
      const std::span<char> space = parser.space();
      const size_t size = stream.copy(space.data(), space.size());
      stream.remove_prefix(size);
      parser.commit(size);
      while (!handshake.done()) {
        auto message = parser.next(Handshake::kMaxBodyBytes);
        if (!message) {
          break;
        }
        if (const auto answer = handshake.receive(std::move(*message))) {
          answers += framed(*answer);
        }
      }
    }
    require(answers.find(kToken) == Bytes::npos, "the token is never sent");
    return answers;
  }

  Handshake handshake;
  detail::FrameParser parser = {};
};

Refusal run_hello(std::string_view bytes) {
  Input input(bytes);
  const uint8_t flags = input.byte() & (kOtherToken | kOtherJob);
  const Credentials accepting{"job", 0, 4, detail::Signer(kToken)};
  const Credentials dialing{(flags & kOtherJob) != 0 ? "other" : "job", kDialer, 4,
                            detail::Signer((flags & kOtherToken) != 0 ? "a guess" : kToken)};
  End acceptor{Handshake(accepting, std::nullopt)};
  End dialer{Handshake(dialing, 0)};

  Refusal refusal = refusal_of([&] {
    const Bytes hello = framed(dialer.handshake.hello());
    const Bytes challenge = acceptor.receive(in_transit(hello, {}, input));
    const Bytes proof = dialer.receive(in_transit(challenge, hello, input));
    acceptor.receive(in_transit(proof, challenge, input));
  });

  if (dialer.handshake.done()) {
    require(flags == 0, "a dialer trusts only its own job and token");
  }
  if (acceptor.handshake.done()) {
    require(dialer.handshake.done(), "only the dialer can make its proof");
    require(acceptor.handshake.peer() == kDialer, "the acceptor learns the true rank");
    return refusal;
  }
  require(!acceptor.handshake.peer(), "a stranger has no rank");
  if (!refusal) {
    return "the handshake is unfinished";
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

std::vector<std::string> hello_seeds() {
  const Bytes flags(1, '\0');
  const Bytes untouched = step(Action::Flip, Bytes(112, '\0'));
  const Credentials credentials{"job", kDialer, 4, detail::Signer(kToken)};
  // What follows the proof is not read, but is there for the fuzzer to move forward.
  const Bytes spare = framed(Handshake::refusal("no")) + framed(Handshake(credentials, 0).hello());
  return {flags + untouched + untouched + untouched,
          flags + step(Action::Flip) + step(Action::Append, spare) + step(Action::Append, spare)};
}

}  // namespace

Target hello_target() {
  return {"hello", run_hello, hello_seeds};
}

}  // namespace tensorcall::fuzz
