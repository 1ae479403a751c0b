#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <tensorcall/transport/link/handshake.h>

namespace tensorcall::detail {
namespace {

using Catch::Matchers::ContainsSubstring;

Credentials worker(Rank rank, const std::string& token = "a secret",
                   const std::string& job = "job") {
  return {job, rank, 3, Signer(token)};
}

}  // namespace

TEST_CASE("two workers with one token learn each other's ranks", "[authentication]") {
  const Credentials zero = worker(0);
  const Credentials two = worker(2);
  Handshake dialer(two, 0);
  Handshake acceptor(zero, std::nullopt);
  const Message challenge = acceptor.receive(dialer.hello()).value();
  const Message proof = dialer.receive(challenge).value();
  CHECK(dialer.done());
  CHECK_FALSE(acceptor.peer());
  CHECK_FALSE(acceptor.receive(proof));
  CHECK(acceptor.done());
  CHECK(acceptor.peer() == 2);
  CHECK_THAT(dialer.hello().body + challenge.body + proof.body, !ContainsSubstring("a secret"));

  SECTION("and the recording of it opens no other link") {
    Handshake again(zero, std::nullopt);
    again.receive(dialer.hello());
    CHECK_THROWS_WITH(again.receive(proof), ContainsSubstring("different tokens"));
  }
}

TEST_CASE("a handshake names what is wrong", "[authentication]") {
  const Credentials zero = worker(0);
  Handshake acceptor(zero, std::nullopt);

  SECTION("the token") {
    const Credentials stranger = worker(1, "a guess");
    Handshake dialer(stranger, 0);
    CHECK_THROWS_WITH(dialer.receive(acceptor.receive(dialer.hello()).value()),
                      ContainsSubstring("different tokens"));
  }
  SECTION("the job") {
    CHECK_THROWS_WITH(acceptor.receive(Handshake(worker(1, "a secret", "other"), 0).hello()),
                      ContainsSubstring("different jobs"));
  }
  SECTION("the version") {
    Message hello = Handshake(worker(1), 0).hello();
    hello.body[0] = 99;
    CHECK_THROWS_WITH(acceptor.receive(hello), ContainsSubstring("version 99"));
  }
  SECTION("a rank") {
    CHECK_THROWS_WITH(acceptor.receive(Handshake(worker(7), 0).hello()),
                      ContainsSubstring("wrong ranks"));
  }
  SECTION("a call that comes first") {
    CHECK_THROWS_WITH(acceptor.receive({{.service = ServiceId::Server}}),
                      ContainsSubstring("did not open with a handshake"));
  }
  CHECK_FALSE(acceptor.done());
}

}  // namespace tensorcall::detail
