#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "catch_and_torch.h"
#include "support/angle.h"
#include "wire/round_trip.h"

namespace tensorcall::test {
namespace {

using Catch::Matchers::ContainsSubstring;

enum class Colour : uint8_t { Red, Green, Blue };

struct Nothing {
  bool operator==(const Nothing&) const = default;
};

struct Record {
  int8_t tiny;
  uint64_t large;
  double real;
  bool flag;
  Colour colour;
  std::string text;
  std::optional<std::string> maybe;
  std::variant<std::monostate, int32_t, std::string> either;
  std::vector<float> numbers;
  std::vector<bool> bits;
  std::vector<Nothing> nothings;
  std::array<int16_t, 3> triple;
  std::tuple<int32_t, std::pair<char, std::string>> nested;
  std::map<std::string, std::list<int64_t>> table;
  std::unordered_map<int32_t, std::deque<std::string>> hashed;
  std::multiset<uint16_t> bag;
  std::chrono::milliseconds time;
  std::complex<float> complex;
  std::vector<Record> children;

  bool operator==(const Record&) const = default;
};

std::string random_text(std::mt19937_64& random) {
  std::string text(below(random, 4) == 0 ? below(random, 300) : below(random, 6), '\0');
  for (char& c : text) {
    c = static_cast<char>(random());
  }
  return text;
}

Record random_record(std::mt19937_64& random, int depth) {
  const auto real = [&] { return std::normal_distribution<float>()(random); };
  const auto integer = [&] { return static_cast<int16_t>(random()); };
  Record record{};
  record.tiny = static_cast<int8_t>(random());
  record.large = random();
  record.real = real();
  record.flag = below(random, 2) == 0;
  record.colour = static_cast<Colour>(below(random, 3));
  record.text = random_text(random);
  if (below(random, 2) == 0) {
    record.maybe = random_text(random);
    record.either = integer();
  } else if (below(random, 2) == 0) {
    record.either = random_text(random);
  }
  record.triple = {integer(), integer(), integer()};
  record.nested = {integer(), {static_cast<char>(random()), random_text(random)}};
  record.time = std::chrono::milliseconds(integer());
  record.complex = {real(), real()};
  for (int64_t count = below(random, 4); count > 0; --count) {
    record.numbers.push_back(real());
    record.bits.push_back(below(random, 2) == 0);
    record.nothings.emplace_back();
    record.table[random_text(random)].push_back(integer());
    record.hashed[static_cast<int32_t>(below(random, 3))].push_back(random_text(random));
    record.bag.insert(static_cast<uint16_t>(below(random, 3)));
    if (depth > 0) {
      record.children.push_back(random_record(random, depth - 1));
    }
  }
  return record;
}

struct Chain {
  std::vector<Chain> next;
};

Chain chain_of(int length) {
  Chain chain;
  while (--length > 0) {
    chain = Chain{{std::move(chain)}};
  }
  return chain;
}

struct Reading {
  at::Tensor state;
  double reward;
  bool done;
};

struct WithBase : Reading {
  int extra;
};
struct WithCArray {
  int values[3];
};
struct WithMutex {
  std::mutex mutex;
};
struct WithPointer {
  std::vector<int*> pointers;
};

}  // namespace

TEST_CASE("random structs of containers arrive equal", "[values]") {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    const Record record = random_record(random, 2);
    REQUIRE(round_trip(record) == record);
  }
}

TEST_CASE("a struct that is cut short or too long is refused", "[bad_messages]") {
  for (uint64_t seed = 0; seed < 5; ++seed) {
    std::mt19937_64 random(seed);
    const detail::Message whole = encode(random_record(random, 1));
    for (size_t size = 0; size < whole.body.size(); ++size) {
      CAPTURE(seed, size);
      REQUIRE(is_refused<Record>({{}, whole.body.substr(0, size)}));
    }
    REQUIRE(is_refused<Record>({{}, whole.body + 'x'}));
  }
}

TEST_CASE("a damaged struct is either read or refused", "[bad_messages]") {
  int refused = 0;
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    std::mt19937_64 random(seed);
    const detail::Message message = encode(random_record(random, 1));
    refused += is_refused<Record>(with_a_byte_changed(message, random)) ? 1 : 0;
  }
  CHECK(refused > 50);
}

TEST_CASE("a count that the message cannot hold is refused before any allocation",
          "[bad_messages]") {
  Writer out;
  out.write_size(uint64_t{1} << 60U);
  const detail::Message lie = std::move(out).take();
  CHECK(is_refused<std::string>(lie));
  CHECK(is_refused<std::vector<double>>(lie));
  CHECK(is_refused<std::vector<Nothing>>(lie));
}

TEST_CASE("nesting is limited on both sides", "[bad_messages]") {
  const Limits shallow{.max_depth = 20};
  CHECK(encode(chain_of(10), shallow).body.size() == 10);
  CHECK_THROWS_WITH(encode(chain_of(11), shallow), ContainsSubstring("limits.max_depth (20)"));
  CHECK_THROWS_AS(decode<Chain>(encode(chain_of(11)), shallow), ProtocolError);
  CHECK(is_refused<Chain>({{}, std::string(1'000'000, '\1')}));
}

TEST_CASE("a user's codec works inside containers") {
  const auto angles = round_trip(std::vector{std::array{Angle(90), Angle(-1.5)}});
  REQUIRE(angles.size() == 1);
  CHECK(angles[0][0].degrees() == 90);
  CHECK(angles[0][1].degrees() == -1.5);
}

TEST_CASE("a type's wire name shows its shape", "[identity]") {
  CHECK(detail::wire_name<Reading>() == "struct<state: tensor, reward: f64, done: bool>");
  CHECK(detail::wire_name<std::map<std::string, std::array<Angle, 2>>>() ==
        "map<tuple<string, array2<Angle>>>");
  CHECK(detail::wire_name<Chain>() == "struct<next: list<outer2>>");
  struct Local {
    Reading first;
    const int8_t second_2;
  };
  CHECK(detail::wire_name<Local>() ==
        "struct<first: struct<state: tensor, reward: f64, done: bool>, second_2: i8>");
  CHECK(detail::wire_name<long long>() == detail::wire_name<int64_t>());
  CHECK(detail::wire_name<std::chrono::seconds>() != detail::wire_name<std::chrono::minutes>());
}

TEST_CASE("aggregates that cannot be taken apart need a codec") {
  STATIC_CHECK(Sendable<Reading>);
  STATIC_CHECK_FALSE(Sendable<WithBase>);
  STATIC_CHECK_FALSE(Sendable<WithMutex>);
  STATIC_CHECK_FALSE(Sendable<WithPointer>);
#ifdef __cpp_aggregate_paren_init
  STATIC_CHECK_FALSE(Sendable<WithCArray>);
#endif
}

}  // namespace tensorcall::test
