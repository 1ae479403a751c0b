#include <atomic>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <tensorcall/transport/connection/multiplexer.h>

#include "support/patience.h"
#include "transport/connections.h"
#include "transport/messages.h"

namespace tensorcall::detail {
namespace {

/// Two multiplexers on one loop, which the test reaches through `on_loop`.
struct MultiplexerPair {
  MultiplexerPair() = default;
  MultiplexerPair(const MultiplexerPair&) = delete;
  MultiplexerPair& operator=(const MultiplexerPair&) = delete;
  ~MultiplexerPair() {
    on_loop([this] {
      writer.fail("the test is over");
      reader.fail("the test is over");
    });
  }

  void on_loop(EventLoop::Task task) {
    loop.post(std::move(task));
    loop.finish_tasks();
  }

  void reconnect(bool nearby) {
    on_loop([this, ends = test::connect_pair(nearby)] {
      writer.attach(ends[0]);
      reader.attach(ends[1]);
    });
  }

  Multiplexer::Done counter() {
    return [this](const Multiplexer::Cause& cause) { ++(cause ? failed : done); };
  }

  std::atomic<int> done = 0;
  std::atomic<int> failed = 0;
  std::atomic<int> violations = 0;
  const Multiplexer::Callbacks callbacks{[](uint64_t) {}, [](uint32_t) {},
                                         [this](const std::string&) { ++violations; }};
  EventLoop loop{"test"};
  Multiplexer writer{loop, callbacks};
  Multiplexer reader{loop, callbacks};
};

/// Returns whether a multiplexer with little patience gives the connection up.
bool breaks(const std::shared_ptr<Connection>& connection) {
  connection->limit_waits_to(std::chrono::milliseconds(20));
  std::atomic<bool> is_broken = false;
  MultiplexerPair pair;
  Multiplexer reader(pair.loop, {[&](uint64_t) { is_broken = true; }, nullptr, nullptr});
  pair.on_loop([&] { reader.attach(connection); });
  const bool has_broken = test::eventually([&] { return is_broken.load(); });
  pair.on_loop([&] { reader.fail("the test is over"); });
  return has_broken;
}

}  // namespace

TEST_CASE("channels carry notes and data across new connections, each byte once", "[link]") {
  const bool nearby = GENERATE(true, false);
  const Bytes sent = test::numbered_message(1, 1'000'000).body;
  Bytes received(sent.size(), '\0');
  Bytes note;
  MultiplexerPair pair;
  pair.on_loop([&] {
    pair.writer.write_note(2, sent);
    pair.writer.write(2, sent, pair.counter());
    pair.writer.write(4, sent, pair.counter());
    pair.writer.write(2, "end", pair.counter());
    pair.reader.read(4, received.data(), sent.size(), pair.counter());
    pair.reader.read(2, nullptr, sent.size(), pair.counter());
    pair.reader.read_note(2, [&](const auto& /*cause*/, std::string_view bytes) { note = bytes; });
  });
  // Each connection lives longer than the last, so they end at all stages of the transfer.
  for (Duration life{100}; pair.done < 4; life = life * 5 / 4) {
    REQUIRE(life < test::kPatience);
    pair.reconnect(nearby);
    std::this_thread::sleep_for(life);
  }
  pair.on_loop([&] { pair.writer.fail("it is given up"); });
  CHECK((note == sent));
  CHECK((received == sent));
  CHECK(pair.done == 4);
  CHECK(pair.failed == 1);  // The last write was never read, so its memory was still borrowed.
  CHECK(pair.violations == 0);
}

TEST_CASE("a record whose length was enlarged in transit breaks its connection", "[link]") {
  const auto ends = test::connect_pair(/*nearby=*/false);
  const std::array<char, 16> resume_from_start{};
  REQUIRE(ends[0]->write({resume_from_start.data(), resume_from_start.size()}) > 0);
  constexpr std::string_view kStartOfLongRecord = "\x17\x03\x03\x20\x20 and no more";
  REQUIRE(::send(ends[0]->socket().get(), kStartOfLongRecord.data(), kStartOfLongRecord.size(), 0) >
          0);
  CHECK(breaks(ends[1]));
}

TEST_CASE("a connection that the peer never takes up breaks, though it stays open", "[link]") {
  const auto ends = test::connect_pair(/*nearby=*/GENERATE(true, false));
  CHECK(breaks(ends[1]));
}

}  // namespace tensorcall::detail
