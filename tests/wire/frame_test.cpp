#include <tensorcall/wire/frame.h>

#include "catch_and_torch.h"
#include "wire/round_trip.h"

namespace tensorcall::test {

TEST_CASE("frames come out whole however the stream is split") {
  for (uint64_t seed = 0; seed < 50; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    std::vector<detail::Bytes> bodies;
    detail::Bytes stream;
    for (uint64_t id = 0; id < 20; ++id) {
      const size_t size =
          id == 7 ? detail::kMaxFrameBodyBytes : below(random, 3) * below(random, 9000);
      bodies.emplace_back(size, static_cast<char>('a' + id));
      detail::append_frame(stream, {{.id = id}, bodies.back()});
    }

    detail::FrameParser parser;
    size_t received = 0;
    for (std::string_view rest = stream; !rest.empty();) {
      const std::span<char> space = parser.space();
      const size_t wanted = 1 + below(random, below(random, 2) == 0 ? 30 : 50'000);
      const size_t size = rest.copy(space.data(), std::min(wanted, space.size()));
      REQUIRE(size > 0);
      parser.commit(size);
      rest.remove_prefix(size);
      for (; const auto message = parser.next(); ++received) {
        REQUIRE(message->header.id == received);
        REQUIRE(message->body == bodies.at(received));
      }
    }
    REQUIRE(received == bodies.size());
  }
}

TEST_CASE("a frame that claims too much is refused at its first four bytes", "[bad_messages]") {
  detail::FrameParser parser;
  parser.commit(std::string_view("GET ").copy(parser.space().data(), 4));
  CHECK_THROWS_AS(parser.next(), ProtocolError);
}

}  // namespace tensorcall::test
