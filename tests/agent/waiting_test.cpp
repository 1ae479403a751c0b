#include <tensorcall/agent/runtime/spinner.h>
#include <tensorcall/agent/runtime/waiting.h>

#include "support/support.h"

namespace waits {
namespace {

using namespace tensorcall::detail;

struct PolledTransport : Transport {
  void start(Receiver& /*receiver*/) override {}
  void send(Rank /*to*/, Message /*message*/) override {}
  void close() override {}
  tensorcall::Traffic traffic() const override { return {}; }

  void begin_polling() override { ++pollers; }
  void end_polling(AfterPolling /*next*/) override { --pollers; }
  void poll() override {
    if (++polls == failing_poll) {
      throw std::bad_alloc();
    }
  }

  int pollers = 0;
  int polls = 0;
  int failing_poll = 0;
};

TEST_CASE("A spinner whose polling throws hands the transport back, and spins again", "[waits]") {
  PolledTransport transport;
  transport.failing_poll = 1;
  Spinner spinner(transport);
  CHECK_THROWS_AS(spinner.spin_until([] { return false; }), std::bad_alloc);
  CHECK(transport.pollers == 0);
  CHECK(spinner.spin_until([&] { return transport.polls == 2; }));
}

TEST_CASE("A task that throws loses none that was postponed, and holds up no later one",
          "[waits]") {
  int ran = 0;
  const std::function<void(int)> descend = [&](int depth) {
    ++ran;
    if (depth < 40) {
      run_unwound([&, depth] { descend(depth + 1); });
    }
    throw std::runtime_error("on the way back");
  };
  CHECK_THROWS_AS(run_unwound([&] { descend(1); }), std::runtime_error);
  CHECK(ran == 40);
  run_unwound([&] { ++ran; });
  CHECK(ran == 41);
}

TEST_CASE("A spinner polls only once when the deadline has passed", "[waits]") {
  PolledTransport transport;
  CHECK_FALSE(Spinner(transport).spin_until([] { return false; }, Clock::now()));
  CHECK(transport.polls == 1);
}

TEST_CASE("A wait that cannot begin is ended for those who were told of it", "[waits]") {
  struct Observer : WaitObserver {
    explicit Observer(bool throws) : fails(throws) {}
    void before_wait(const Wait& /*wait*/) override {
      ++open_waits;
      if (fails) {
        throw std::bad_alloc();
      }
    }
    void after_wait() override { --open_waits; }

    bool fails;
    int open_waits = 0;
  };
  Observer outer(false);
  Observer middle(true);
  Observer inner(false);
  CHECK_THROWS_AS(Waiting(), std::bad_alloc);
  CHECK(std::tuple(outer.open_waits, middle.open_waits, inner.open_waits) == std::tuple(0, 0, 0));
}

}  // namespace
}  // namespace waits
