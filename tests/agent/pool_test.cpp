#include "support/probes.h"

using namespace tensorcall::test;

namespace pools {
namespace {

/// Blocks on the other of two workers, which blocks on this one, and so on.
int64_t descend(int64_t levels) {
  return levels == 0 ? 0 : 1 + rpc::rpc_sync<&descend>(1 - rpc::get_worker_info().rank, levels - 1);
}

std::vector<rpc::Future<void>> repeat(int count, const std::function<rpc::Future<void>()>& start) {
  std::vector<rpc::Future<void>> calls(count);
  std::ranges::generate(calls, start);
  return calls;
}

TEST_CASE("As many handlers run at once as were asked for, and 16 by default", "[thread_pool]") {
  const int threads = GENERATE(1, 3, 16);
  LocalCluster workers(2, [&](Setup& worker) {
    add_probes(worker);
    if (threads != 16) {
      worker.options.num_worker_threads = threads;
    }
  });
  const Gate gate = Gate::make();
  const auto calls = repeat(threads + 5, [&] { return workers[0].rpc_async<&occupy>(1, gate); });
  CHECK(reached_here(gate, threads));
  CHECK_FALSE(eventually([&] { return arrivals(gate) > threads; }, 100ms));
  CHECK(workers[1].stats().num_worker_threads == threads);
  CHECK(workers[1].stats().live_threads == threads);
  CHECK(std::cmp_equal(workers[0].stats().pending_calls, threads + 5));
  open_gate(gate);
  rpc::wait_all(calls);
  CHECK(arrivals(gate) == threads + 5);
}

TEST_CASE("The counts of references and contexts can be read", "[thread_pool]") {
  LocalCluster workers(2, add_probes);
  std::vector references{workers[0].remote<&sum>(1, 1, 1), workers[0].remote<&sum>(1, 2, 2),
                         workers[0].make_rref(int64_t{1})};
  references.push_back(references.front());
  CHECK(eventually([&] { return workers[1].stats().owned_rrefs == 2; }));
  CHECK(workers[0].stats().owned_rrefs == 1);
  CHECK(workers[0].stats().held_rrefs == 3);
  CHECK(workers[1].stats().held_rrefs == 0);
  CHECK(workers[0].stats().autograd_contexts == 0);
  references.clear();
  CHECK(all_references_end());
}

TEST_CASE("More handlers can block on nested calls than the pool has threads", "[thread_pool]") {
  const ProcessCluster cluster(2, [](Setup& worker) {
    add_probes(worker);
    worker.registry.add<&descend>();
    worker.options.num_worker_threads = 1;
  });
  CHECK(rpc::rpc_sync<&descend>(1, 100) == 100);
  std::vector<rpc::Future<int64_t>> calls(40);
  std::ranges::generate(calls, [] { return rpc::rpc_async<&descend>(1, 5); });
  CHECK(rpc::wait_all(calls) == std::vector<int64_t>(40, 5));
}

TEST_CASE("Beyond max_threads, calls stay queued until a thread is free", "[thread_pool]") {
  LocalCluster workers(2, [](Setup& worker) {
    add_probes(worker);
    worker.options.num_worker_threads = 1;
    worker.options.max_threads = 4;
  });
  const Gate gate = Gate::make();
  const auto calls = repeat(10, [&] { return workers[0].rpc_async<&wait_at>(1, gate); });
  CHECK(reached_here(gate, 4));
  CHECK_FALSE(eventually([&] { return arrivals(gate) > 4; }, 100ms));
  open_gate(gate);
  rpc::wait_all(calls);
  CHECK(arrivals(gate) == 10);
}

TEST_CASE("Spare threads end even while a trickle of calls goes on", "[leaks]") {
  LocalCluster workers(1, [](Setup& worker) {
    add_probes(worker);
    worker.options.num_worker_threads = 2;
  });
  const Gate gate = Gate::make();
  const auto calls = repeat(20, [&] { return rpc::rpc_async<&wait_at>(0, gate); });
  REQUIRE(reached(0, gate, 20));
  open_gate(gate);
  rpc::wait_all(calls);
  CHECK(eventually([] { return stats_of(0).live_threads <= 4; }));
}

}  // namespace
}  // namespace pools
