// The network, the clock and the scheduler themselves, on which all other simulations rely.

#include <csignal>
#include <future>
#include <sys/resource.h>

#include "simulation/simulated_cluster.h"
#include "support/probes.h"

using namespace tensorcall::test;

namespace simulator {
namespace {

using Ids = std::vector<uint64_t>;

/// Two transports with no agents. It records what the second one receives.
class Pair final : private rpc::detail::Transport::Receiver {
 public:
  Pair() {
    network_.set_latency([](const Message& message) { return message.header.id * 1ms; });
    receiver_->start(*this);
  }

  /// The message takes as many milliseconds as its id says.
  void send(uint64_t id, uint64_t lane = 0) { sender_->send(1, {{.id = id, .lane = lane}}); }
  Ids received_after(rpc::Duration time) {
    std::this_thread::sleep_for(time);
    return received_;
  }
  Network& network() { return network_; }

  static constexpr uint64_t kLoss = 0;

 private:
  void on_message(int /*from*/, Message message) override {
    received_.push_back(message.header.id);
  }
  void on_peer_lost(int /*peer*/, const std::string& /*cause*/) override {
    received_.push_back(kLoss);
  }

  Scheduler scheduler_{0};
  Ids received_;
  Network network_{2};
  std::unique_ptr<rpc::detail::Transport> sender_ = network_.transport_of(0);
  std::unique_ptr<rpc::detail::Transport> receiver_ = network_.transport_of(1);
};

TEST_CASE("Messages overtake each other, except in a lane", "[simulator]") {
  Pair pair;
  pair.send(4, /*lane=*/7);
  pair.send(1, /*lane=*/7);
  pair.send(3);
  pair.send(2);
  CHECK(pair.received_after(2500us) == Ids{2});
  CHECK(pair.received_after(1s) == Ids{2, 3, 4, 1});
}

TEST_CASE("A paused message, and its lane, wait until the network resumes", "[simulator]") {
  Pair pair;
  pair.network().pause([](int, int, const Message& message) { return message.header.id == 1; });
  pair.send(1, /*lane=*/7);
  pair.send(2, /*lane=*/7);
  pair.send(3);
  CHECK(pair.received_after(1h) == Ids{3});
  pair.network().resume();
  CHECK(pair.received_after(1us) == Ids{3, 1, 2});
}

TEST_CASE("A cut is reported once, and no message follows it", "[simulator]") {
  Pair pair;
  pair.send(1);
  pair.send(3);
  CHECK(pair.received_after(2ms) == Ids{1});
  pair.network().cut(0, 1);
  pair.network().cut(1, 0);
  pair.send(1);
  CHECK(pair.received_after(1h) == Ids{1, Pair::kLoss});
}

TEST_CASE("A call times out at its deadline, a simulated day later", "[simulator]") {
  SimulatedCluster workers(2, add_probes);
  const Gate gate = Gate::make();
  const auto call = rpc::rpc_async<&pass_later>({1, 24h}, gate);
  std::this_thread::sleep_for(24h - 1ms);
  CHECK_FALSE(call.done());
  std::this_thread::sleep_for(2ms);
  REQUIRE(call.done());
  CHECK_THROWS_AS(call.get(), rpc::TimeoutError);
  open_gate(gate);
}

TEST_CASE("Some schedules show a race, and others do not", "[simulator]") {
  std::set<int> totals;
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Scheduler scheduler(seed);
    int total = 0;
    std::mutex mutex;
    in_parallel(2, [&](int /*thread*/) {
      const int before = total;
      const std::scoped_lock lock(mutex);
      total = before + 1;
    });
    totals.insert(total);
  }
  CHECK(totals == std::set{1, 2});
}

TEST_CASE("A hang ends the process, also if a thread polls", "[simulator]") {
  const Process::Main hang = [](const Process::Arguments& arguments) {
    const rlimit no_core_file{};
    ::setrlimit(RLIMIT_CORE, &no_core_file);
    const Scheduler scheduler(0);
    while (arguments[0] == "poll") {
      std::this_thread::sleep_for(1ms);
    }
    std::promise<void> never_kept;
    never_kept.get_future().wait();
    return 0;
  };
  CHECK(Process(hang, {GENERATE("wait", "poll")}).wait() == 128 + SIGABRT);
}

}  // namespace
}  // namespace simulator
