#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <tensorcall/transport/connection/handshake.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

using Catch::Matchers::ContainsSubstring;

Credentials worker(Rank rank, const std::string& token = "a secret") {
  return {"job", rank, 3, Signer(token)};
}

/// Two sides that pass each other all that they send, until neither has more to say.
struct Meeting {
  Meeting(const Credentials& dialing, const Credentials& accepting,
          Handshake::AsAcceptor side = {.serial = 20})
      : dialer(dialing, Handshake::AsDialer{0, 7, 10}), acceptor(accepting, std::move(side)) {
    Bytes to_dialer;
    do {
      const Bytes to_acceptor = step(dialer, to_dialer, dialers_error);
      to_dialer = step(acceptor, to_acceptor, acceptors_error);
      from_dialer += to_acceptor;
      from_acceptor += to_dialer;
    } while (!to_dialer.empty());
  }

  static Bytes step(Handshake& side, std::string_view input, std::string& error) {
    Bytes output;
    try {
      if (error.empty()) {
        side.advance(input, output);
      }
    } catch (const ProtocolError& failure) {
      error = failure.what();
    }
    return output;
  }

  Handshake dialer;
  Handshake acceptor;
  Bytes from_dialer;
  Bytes from_acceptor;
  std::string dialers_error;
  std::string acceptors_error;
};

Bytes decrypt_all(Tls& tls, std::string_view input) {
  Bytes text(input.size(), '\0');
  text.resize(tls.decrypt(input, text));
  return text;
}

}  // namespace

TEST_CASE("two workers with one token agree on their terms, unseen", "[authentication]") {
  const Credentials zero = worker(0);
  const Credentials two = worker(2);
  Meeting meeting(two, zero);
  CHECK(meeting.dialers_error + meeting.acceptors_error == "");
  CHECK(meeting.acceptor.terms().peer == 2);
  CHECK(meeting.acceptor.terms().purpose == 7);
  CHECK(meeting.acceptor.terms().generation == 20);
  CHECK(meeting.dialer.terms().generation == 20);
  CHECK_THAT(meeting.from_dialer + meeting.from_acceptor, !ContainsSubstring("a secret"));

  SECTION("and the recording of it opens no other connection") {
    Handshake again(zero, Handshake::AsAcceptor{});
    std::string error;
    Meeting::step(again, meeting.from_dialer, error);
    CHECK_THAT(error, ContainsSubstring("TLS failed"));
  }
  SECTION("and a flipped or repeated record is never delivered") {
    const auto sender = meeting.dialer.take_tls();
    const auto receiver = meeting.acceptor.take_tls();
    Bytes record;
    sender->encrypt("a call", record);
    CHECK_THAT(record, !ContainsSubstring("a call"));
    if (GENERATE(true, false)) {
      record[8] ^= 1;
    } else {
      CHECK(decrypt_all(*receiver, record) == "a call");
    }
    CHECK_THROWS_AS(decrypt_all(*receiver, record), ProtocolError);
  }
}

TEST_CASE("a session changes its key before that is worn out", "[authentication]") {
  const Credentials zero = worker(0);
  const Credentials one = worker(1);
  Meeting meeting(one, zero);
  const auto sender = meeting.dialer.take_tls();
  const auto receiver = meeting.acceptor.take_tls();
  size_t first_size = 0;
  int updates = 0;
  int wrong = 0;
  for (Bytes record; first_size == 0 || updates == 0; record.clear()) {
    sender->encrypt("x", record);
    first_size = first_size == 0 ? record.size() : first_size;
    updates += record.size() > first_size ? 1 : 0;  // The update is a record of its own.
    wrong += decrypt_all(*receiver, record) == "x" ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE("only two workers that share a host and both take shortcuts do without encryption",
          "[authentication]") {
  Credentials zero = worker(0);
  Credentials one = worker(1);
  zero.network = GENERATE("", "here", "there");
  one.network = GENERATE("", "here");
  const bool is_local = GENERATE(true, false);
  zero.encrypt = one.encrypt = GENERATE(true, false);
  Meeting meeting(one, zero, {.is_local = is_local});
  const bool is_nearby = is_local && zero.network == "here" && one.network == "here";
  for (Handshake* side : {&meeting.dialer, &meeting.acceptor}) {
    CHECK(side->terms().is_nearby == is_nearby);
    CHECK((side->take_tls() != nullptr) == (zero.encrypt && !is_nearby));
  }
}

TEST_CASE("a handshake tells both sides what is wrong", "[authentication]") {
  const Credentials zero = worker(0);
  Credentials other = worker(1);
  Handshake::AsAcceptor side;
  std::string reason;
  SECTION("the token") {
    other = worker(1, "a guess");
    reason = "different tokens";
  }
  SECTION("the job") {
    other.job = "other";
    reason = "different jobs";
  }
  SECTION("a rank") {
    other.rank = GENERATE(0, 7);
    reason = "wrong ranks";
  }
  SECTION("encryption") {
    other.encrypt = false;
    reason = "TENSORCALL_ENCRYPT";
  }
  SECTION("a loss") {
    side.is_dropped = [](Rank rank) { return rank == 1; };
    reason = "given this worker up";
  }
  const Meeting meeting(other, zero, side);
  CHECK_THAT(meeting.dialers_error, ContainsSubstring(reason));
  CHECK_THAT(meeting.acceptors_error, ContainsSubstring(reason));
}

}  // namespace tensorcall::detail
