#include <future>

#include "simulation/simulated_cluster.h"
#include "support/captured_log.h"
#include "support/probes.h"

using namespace tensorcall::test;

namespace stops {
namespace {

/// Work that wanders among the workers, with nobody waiting for it, and ends at worker0's gate.
void wander(int hops, Gate gate) {
  std::this_thread::sleep_for(5ms);
  const int next = hops % 3;
  if (hops == 0) {
    rpc::rpc_async<&sum>(1, 1, 2).then(
        [gate](const auto&) { rpc::rpc_async<&open_gate>(0, gate); });
  } else if (hops % 2 == 0) {
    rpc::rpc_async<&wander>(next, hops - 1, gate);
  } else {
    rpc::remote<&wander>(next, hops - 1, gate);
  }
}

rpc::RRef<Tracked> kept;
void keep(rpc::RRef<Tracked> object) {
  kept = std::move(object);
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&wander, &keep>();
}

bool is_ready(const std::future<void>& future, std::chrono::milliseconds time) {
  return future.wait_for(time) == std::future_status::ready;
}

TEST_CASE("A worker that has asked to stop serves until the last one has", "[stopping]") {
  const int late = GENERATE(0, 2);
  const bool by_destructor = GENERATE(false, true);
  SimulatedCluster workers(3, serve);
  const auto stop = [&](int rank) {
    return std::async(std::launch::async, [&, rank] {
      rpc::Agent& agent = workers[rank];
      by_destructor ? static_cast<void>(rpc::Agent(agent.core())) : agent.shutdown();
    });
  };
  auto first = stop(2 - late);
  auto second = stop(1);
  CHECK_FALSE(is_ready(first, 50ms));
  for (int rank = 0; rank < 3; ++rank) {
    CHECK(workers[late].remote<Tracked>(rank, 4).rpc_sync<&Tracked::value>() == 4);
  }
  CHECK_FALSE(is_ready(second, 0ms));
  workers[late].shutdown(kPatience);
  first.get();
  second.get();
}

TEST_CASE("A graceful stop waits for work that nobody else waits for", "[stopping]") {
  SimulatedCluster cluster(3, serve);
  const Gate gate = Gate::make();
  const auto unawaited = rpc::rpc_async<&wander>(1, 30, gate);
  cluster.finish();
  CHECK_NOTHROW(unawaited.get());
  CHECK(pass_later(gate).done());
}

TEST_CASE("References that are held at a graceful stop are released, without complaint",
          "[stopping]") {
  SimulatedCluster workers(2, serve);
  const CapturedLog log;
  rpc::rpc_sync<&keep>(1, rpc::remote<Tracked>(0, 1));
  const auto theirs = rpc::remote<Tracked>(1, 2);
  CHECK(theirs.rpc_sync<&Tracked::value>() == 2);
  CHECK(eventually([] { return live_objects() == 2; }));

  workers.finish();
  CHECK(live_objects() == 0);
  for (const int rank : {0, 1}) {
    CHECK(workers[rank].stats().owned_rrefs == 0);
    CHECK(workers[rank].stats().held_rrefs == 0);
  }
  CHECK(log.text().empty());
}

TEST_CASE("A graceful stop that has lost a worker is an error, and still stops the rest",
          "[stopping]") {
  const int victim = GENERATE(0, 1, 2);
  const bool dies_during_stop = GENERATE(false, true);
  SimulatedCluster workers(3, serve);
  if (!dies_during_stop) {
    workers.kill(victim);
  }
  auto stops = start_threads(2, [&](int index) { workers[(victim + 1 + index) % 3].shutdown(); });
  if (dies_during_stop) {
    CHECK_FALSE(is_ready(stops[0], 100ms));
    workers.kill(victim);
  }
  for (auto& stop : stops) {
    CHECK_FAILS(stop.get(), rpc::PeerLostError, "worker" + std::to_string(victim) + " was lost");
  }
  for (int rank = 0; rank < 3; ++rank) {
    CHECK(workers[rank].stats().live_threads == 0);
  }
  CHECK_FAILS(rpc::get_worker_info(), rpc::UsageError, "no agent is running");
}

}  // namespace
}  // namespace stops
