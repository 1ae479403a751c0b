#include <catch2/catch_test_macros.hpp>

#include <tensorcall/transport/heartbeat.h>

namespace tensorcall::detail {

TEST_CASE("a silent peer is pinged, and given up within the timeout", "[heartbeats]") {
  using namespace std::chrono_literals;
  for (const Duration timeout : {Duration(100ms), Duration(10s), Duration(60s)}) {
    Pulse pulse;
    pulse.note_heard();
    CHECK(pulse.tick(timeout) == Pulse::Action::Pong);
    Duration silence = Pulse::interval_for(timeout);  // At most, by the tick that heard it.
    int pings = 0;
    for (auto action = Pulse::Action::Rest; action != Pulse::Action::GiveUp && silence < 1h;) {
      action = pulse.tick(timeout);
      pings += action == Pulse::Action::Ping ? 1 : 0;
      silence += Pulse::interval_for(timeout);
    }
    CHECK(silence == timeout);
    CHECK(pings >= 7);
  }
}

TEST_CASE("traffic stands in for heartbeats, and without a timeout nobody is given up",
          "[heartbeats]") {
  Pulse pulse;
  for (int tick = 0; tick < 100; ++tick) {
    pulse.note_heard();
    pulse.note_sent();
    CHECK(pulse.tick(std::chrono::seconds(1)) == Pulse::Action::Rest);
  }
  for (int tick = 0; tick < 100; ++tick) {
    CHECK(pulse.tick(Duration::zero()) == Pulse::Action::Rest);
  }
}

}  // namespace tensorcall::detail
