// Workers of a fixed group that freeze or die.
#include <future>

#include <tensorcall/autograd/autograd.h>

#include "faults/journal.h"
#include "support/probes.h"

using namespace tensorcall::test;

namespace losses {
namespace {

// Short, and yet long enough for a healthy worker on a crowded machine.
constexpr auto kHeartbeatTimeout = 2s;

std::vector<rpc::RRef<Tracked>> hoard;
void keep(rpc::RRef<Tracked> object) {
  hoard.push_back(std::move(object));
}

at::Tensor twice(const at::Tensor& x) {
  return 2 * x;
}

void hold_context(int rank, Gate gate) {
  const rpc::autograd::Context context;
  rpc::rpc_sync<&twice>(rank, torch::ones({2}, torch::requires_grad()));
  wait_at(gate);
}

/// Whether a call to that worker fails because it is lost.
bool finds_lost(int rank) {
  try {
    rpc::rpc_sync<&own_name>(rank);
    return false;
  } catch (const rpc::PeerLostError&) {
    return true;
  }
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&keep, &twice, &hold_context, &finds_lost>();
  worker.options.heartbeat_timeout = kHeartbeatTimeout;
}

const Journal* journal = nullptr;
void serve_with_journal(Setup& worker) {
  serve(worker);
  if (journal != nullptr) {
    std::exchange(journal, nullptr)->attach_to(worker);
  }
}

TEST_CASE("A frozen peer is lost, all that it held is reclaimed, and its return does no harm",
          "[heartbeats][peer_loss]") {
  const Journal events;
  journal = &events;
  ProcessCluster cluster(3, serve_with_journal);
  const Gate gate = Gate::make();
  rpc::rpc_sync<&keep>(1, rpc::remote<Tracked>(0, 1));
  rpc::rpc_sync<&keep>(1, rpc::remote<Tracked>(2, 2));
  const auto theirs = rpc::remote<Tracked>(1, 3);
  const auto waiting = rpc::rpc_async<&hold_context>({1, 0s}, 2, gate);
  REQUIRE(reached(1, gate));
  CHECK(stats_of(2).autograd_contexts == 1);
  // An owner confirms a reference before it makes the value.
  CHECK(eventually([] { return live_objects() == 1 && rpc::rpc_sync<&live_objects>(2) == 1; }));

  const bool by_freezing = GENERATE(true, false);
  by_freezing ? cluster.process(1).pause() : cluster.kill(1);
  const auto transfer = rpc::rpc_async<&twice>({1, 0s}, torch::ones({8'000'000}));
  const std::string cause = by_freezing ? "no heartbeat for 2 s" : "worker1 was lost";
  CHECK_FAILS(waiting.get(), rpc::PeerLostError, "hold_context", "worker1 was lost", cause);
  CHECK_FAILS(transfer.get(), rpc::PeerLostError, cause);
  CHECK_FAILS(theirs.rpc_sync<&Tracked::value>(), rpc::PeerLostError, cause);
  CHECK(events.comes_to({"!worker1"}));
  CHECK_THAT(events.last_cause(), Catch::Matchers::ContainsSubstring(cause));
  CHECK(eventually([] {
    const rpc::Stats other = stats_of(2);
    return live_objects() + rpc::rpc_sync<&live_objects>(2) == 0 &&
           other.owned_rrefs + other.autograd_contexts == 0;
  }));

  if (by_freezing) {
    cluster.process(1).resume();
    CHECK(rpc::rpc_sync<&twice>(2, torch::ones({1'000'000})).eq(2).all().item<bool>());
    CHECK(finds_lost(1));
    cluster.kill(1);
  }
  CHECK_FAILS(cluster.agent().shutdown(kPatience), rpc::PeerLostError, "worker1");
  cluster.finish();
  CHECK(events.entries() == Journal::Entries{"!worker1"});
}

TEST_CASE("A peer that is busy or briefly frozen is not taken for lost", "[heartbeats]") {
  const Journal events;
  journal = &events;
  ProcessCluster cluster(2, [](Setup& worker) {
    serve_with_journal(worker);
    worker.options.num_worker_threads = 1;
    if (worker.rank == 1) {
      worker.options.heartbeat_timeout = 0s;  // It answers all the same.
    }
  });
  const Gate gate = Gate::make();
  const auto busy = rpc::rpc_async<&occupy>({1, kHeartbeatTimeout + 500ms}, gate);
  const auto queued = rpc::rpc_async<&sum>(1, 1, 2);
  cluster.process(1).pause();
  CHECK_FALSE(busy.wait_for(kHeartbeatTimeout / 5));
  cluster.process(1).resume();
  CHECK_THROWS_AS(busy.get(), rpc::TimeoutError);
  CHECK_FALSE(queued.done());
  CHECK(events.entries().empty());
  cluster.kill(1);
}

TEST_CASE("A group that stops in good order reports no loss", "[stopping]") {
  const std::array<Journal, 4> events;
  LocalCluster workers(4, [&](Setup& worker) {
    serve(worker);
    events.at(worker.rank).attach_to(worker);
  });
  workers.on_each([](rpc::Agent& agent) {
    for (int rank = 0; rank < 4; ++rank) {
      agent.rpc_sync<&own_name>(rank);
    }
  });
  workers.finish();
  for (const Journal& one : events) {
    CHECK(one.entries().empty());
  }
}

TEST_CASE("A heartbeat timeout that is too short is refused") {
  CHECK_FAILS(LocalCluster(1, [](Setup& worker) { worker.options.heartbeat_timeout = 1ms; }),
              rpc::UsageError, "heartbeat timeout", "100 ms");
}

TEST_CASE("When a worker dies or freezes during a graceful stop, the rest return and name it",
          "[stopping]") {
  const bool freezes = GENERATE(true, false);
  const int victim = freezes ? 0 : 2;
  end_shared_cluster();
  const FreePort port;
  Process process(
      [](const Process::Arguments& arguments) {
        Setup setup(std::stoi(arguments[0]), 3, arguments[1]);
        serve(setup);
        const rpc::Agent agent = setup.start();
        wait_at(Gate::make());  // It is late, and never asks to stop.
        return 1;
      },
      {std::to_string(victim), port.init_method()});

  rpc::Promise<void> may_stop;
  std::atomic<int> started = 0;
  std::vector<std::future<void>> stops;
  for (const int rank : {1, 2 - victim}) {
    stops.push_back(std::async(std::launch::async, [&, rank, signal = may_stop.get_future()] {
      Setup setup(rank, 3, port.init_method());
      serve(setup);
      rpc::Agent agent = setup.start();
      agent.rpc_sync<&own_name>(victim);
      ++started;
      signal.wait_for(kPatience);
      agent.shutdown();
    }));
  }
  CHECK(eventually([&] { return started == 2; }));
  may_stop.set_value();
  // The victim that dies is first late by more than the timeout, which alone must not lose it.
  const auto lateness = freezes ? 100ms : kHeartbeatTimeout + 500ms;
  CHECK(stops[0].wait_for(lateness) == std::future_status::timeout);
  freezes ? process.pause() : process.kill();
  for (auto& stop : stops) {
    CHECK_FAILS(stop.get(), rpc::PeerLostError, "worker" + std::to_string(victim) + " was lost");
  }
}

}  // namespace
}  // namespace losses
