#include <algorithm>
#include <array>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <tensorcall/transport/heartbeat.h>

namespace tensorcall::detail {
namespace {

using namespace std::chrono_literals;

constexpr Deadline kStart(1h);

/// Two workers that send nothing but heartbeats, on a simulated clock.
struct QuietPair {
  /// Returns whether both have kept each other until then.
  bool run_until(Deadline end, bool is_connected) {
    while (true) {
      const size_t side = due[0] <= due[1] ? 0 : 1;
      const Deadline now = due.at(side);
      if (now >= end) {
        return true;
      }
      ++checks;
      const Heartbeat::Action action = sides.at(side).check(timeouts.at(side), now);
      due.at(side) = sides.at(side).next_check();
      if (action == Heartbeat::Action::GiveUp) {
        return false;
      }
      if (action == Heartbeat::Action::Ping && is_connected) {
        ++pings;
        sides.at(1 - side).note_ping(now);
        sides[0].note_heard(now);
        sides[1].note_heard(now);
      }
    }
  }

  std::array<Duration, 2> timeouts;
  std::array<Deadline, 2> due = {kStart, kStart + 7ms};
  std::array<Heartbeat, 2> sides = {};
  int checks = 0;
  int pings = 0;
};

}  // namespace

TEST_CASE("a silent peer is pinged, and given up at the timeout", "[heartbeats]") {
  const Duration timeout = GENERATE(Duration(100ms), Duration(10s), Duration(60s));
  const Duration first_check = Heartbeat::interval_for(timeout) * GENERATE(0, 1, 3, 4) / 4;
  Heartbeat heartbeat;
  heartbeat.note_heard(kStart);
  Deadline now = kStart + first_check;
  int pings = 0;
  for (; now < kStart + 1h; now = heartbeat.next_check()) {
    const Heartbeat::Action action = heartbeat.check(timeout, now);
    if (action == Heartbeat::Action::GiveUp) {
      break;
    }
    pings += action == Heartbeat::Action::Ping ? 1 : 0;
  }
  CHECK(now - kStart == timeout);
  CHECK(pings >= 7);
}

TEST_CASE("a quiet pair checks and pings once an interval", "[heartbeats]") {
  QuietPair pair{{10s, 10s}};
  REQUIRE(pair.run_until(kStart + 150s, /*is_connected=*/true));
  CHECK(pair.pings == 100);
  CHECK(pair.checks <= 2 * 101);
}

TEST_CASE("a quiet pair outlasts most of the shorter timeout, wherever an outage begins",
          "[heartbeats]") {
  const Duration timeout = GENERATE(Duration(1s), Duration(10s));
  const Duration other = GENERATE(Duration(0s), Duration(10s), Duration(60s));
  for (Deadline begin = kStart + 20s; begin < kStart + 23s; begin += 10ms) {
    QuietPair pair{{timeout, other}};
    REQUIRE(pair.run_until(begin, /*is_connected=*/true));
    REQUIRE(pair.run_until(begin + timeout * 84 / 100, /*is_connected=*/false));
    REQUIRE_FALSE(pair.run_until(begin + timeout, /*is_connected=*/false));
  }
}

TEST_CASE("a worker that was frozen does not blame its peer", "[heartbeats]") {
  Heartbeat heartbeat;
  heartbeat.note_heard(kStart);
  for (const Duration time : {0min, 1min, 2min}) {
    CHECK(heartbeat.check(10s, kStart + time) == Heartbeat::Action::Ping);
  }
}

TEST_CASE("without a timeout, a peer is pinged only while it is heard, and never given up",
          "[heartbeats]") {
  Heartbeat heartbeat;
  Deadline now = kStart;
  for (const bool is_heard : {true, false}) {
    for (int check = 0; check < 100; ++check, now = heartbeat.next_check()) {
      if (is_heard) {
        heartbeat.note_heard(now);
      }
      CHECK(heartbeat.check(Duration::zero(), now) ==
            (is_heard ? Heartbeat::Action::Ping : Heartbeat::Action::None));
    }
  }
}

}  // namespace tensorcall::detail
