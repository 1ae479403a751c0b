#include <atomic>
#include <random>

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

TEST_CASE("a multiplexer that is sent random records stays within its reader's memory",
          "[bad_messages]") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int violations = 0;
  for (int round = 0; round < 200; ++round) {
    // A record is two kinds of 16 bits, a channel and a size. The first one resumes.
    Bytes records(16, '\0');
    for (int record = 0; record < 4; ++record) {
      const std::array<uint32_t, 4> header{
          static_cast<uint32_t>(random() % 5 + (random() % 2 << 16U)), 2,
          static_cast<uint32_t>(random() % 3 * 8), random() % 9 == 0 ? 1U : 0U};
      records.append(reinterpret_cast<const char*>(header.data()), sizeof header);
      records.append(header[2], 'x');
    }
    Bytes memory(32, '\0');
    MultiplexerPair pair;
    const auto ends = test::connect_pair(/*nearby=*/true);
    REQUIRE(ends[0]->write(records) == records.size());
    pair.on_loop([&] {
      pair.reader.read(2, memory.data(), 16, pair.counter());
      pair.reader.attach(ends[1]);
    });
    CHECK(memory.ends_with(Bytes(16, '\0')));
    violations += pair.violations;
  }
  CHECK(violations > 100);
}

}  // namespace tensorcall::detail
