#include <catch2/catch_test_macros.hpp>

#include <tensorcall/transport/heartbeat.h>

namespace tensorcall::detail {

TEST_CASE("a silent peer is pinged, and given up within the timeout", "[heartbeats]") {
  using namespace std::chrono_literals;
  for (const Duration timeout : {Duration(100ms), Duration(10s), Duration(60s)}) {
    Heartbeat heartbeat;
    heartbeat.note_heard();
    CHECK(heartbeat.tick(timeout) == Heartbeat::Action::Pong);
    Duration silence = Heartbeat::interval_for(timeout);  // At most, by the tick that heard it.
    int pings = 0;
    for (auto action = Heartbeat::Action::None;
         action != Heartbeat::Action::GiveUp && silence < 1h;) {
      action = heartbeat.tick(timeout);
      pings += action == Heartbeat::Action::Ping ? 1 : 0;
      silence += Heartbeat::interval_for(timeout);
    }
    CHECK(silence == timeout);
    CHECK(pings >= 7);
  }
}

TEST_CASE("traffic stands in for heartbeats, and without a timeout nobody is given up",
          "[heartbeats]") {
  Heartbeat heartbeat;
  for (int tick = 0; tick < 100; ++tick) {
    heartbeat.note_heard();
    heartbeat.note_sent();
    CHECK(heartbeat.tick(std::chrono::seconds(1)) == Heartbeat::Action::None);
  }
  for (int tick = 0; tick < 100; ++tick) {
    CHECK(heartbeat.tick(Duration::zero()) == Heartbeat::Action::None);
  }
}

}  // namespace tensorcall::detail
