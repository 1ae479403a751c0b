#include "simulation/simulated_cluster.h"
#include "support/probes.h"

using namespace tensorcall::test;

namespace gathers {
namespace {

using Numbers = std::vector<int64_t>;

/// No members means everyone.
Numbers gather(int64_t value, std::vector<int> members, std::string tag) {
  return rpc::all_gather(value,
                         {.members = {members.begin(), members.end()}, .tag = std::move(tag)});
}

std::vector<at::Tensor> gather_tensors(int64_t size) {
  return rpc::all_gather(torch::full({size}, rpc::get_worker_info().rank));
}

void meet() {
  rpc::barrier();
}
void gather_text() {
  rpc::all_gather(std::string("text"));
}

/// Whether each of many rounds, on a series of its own, gave that round's values.
bool gather_rounds(int64_t series) {
  bool right = true;
  for (int64_t round = 0; round < 20; ++round) {
    const int64_t base = 1000 * series + 10 * round;
    right = gather(base + rpc::get_worker_info().rank, {}, std::to_string(series)) ==
                Numbers{base, base + 1, base + 2} &&
            right;
  }
  return right;
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&gather, &gather_tensors, &meet, &gather_text, &gather_rounds>();
}

TEST_CASE("A barrier returns once all have arrived, whoever is last", "[barriers]") {
  const SimulatedCluster workers(3, serve);
  for (const int last : {0, 1, 2}) {
    const std::vector early{rpc::rpc_async<&meet>((last + 1) % 3),
                            rpc::rpc_async<&meet>((last + 2) % 3)};
    CHECK_FALSE(early[0].wait_for(50ms));
    CHECK_FALSE(early[1].done());
    rpc::rpc_sync<&meet>(last);
    rpc::wait_all(early);
  }
}

TEST_CASE("An all-gather gives every member all values, by rank", "[barriers]") {
  const SimulatedCluster workers(3, serve);
  for (const int64_t size : {2, 200'000}) {
    const auto others = std::vector{rpc::rpc_async<&gather_tensors>(1, size),
                                    rpc::rpc_async<&gather_tensors>(2, size)};
    for (const auto& all : {gather_tensors(size), others[0].get(), others[1].get()}) {
      REQUIRE(all.size() == 3);
      for (int rank = 0; rank < 3; ++rank) {
        CHECK(all[rank].equal(torch::full({size}, rank)));
      }
    }
  }
}

TEST_CASE("A subset meets without the rest, even while another meeting is open", "[barriers]") {
  const SimulatedCluster workers(3, serve);
  const auto open = rpc::rpc_async<&gather>(1, 1, std::vector{0, 1}, "");
  const auto first = rpc::rpc_async<&gather>(1, 10, std::vector{1, 2}, "");
  CHECK(rpc::rpc_sync<&gather>(2, 20, std::vector{2, 1}, "") == Numbers{10, 20});
  CHECK(first.get() == Numbers{10, 20});
  CHECK_FALSE(open.done());
  CHECK(rpc::all_gather(int64_t{0}, {.members = {"worker1", rpc::get_worker_info()}}) ==
        Numbers{0, 1});
  CHECK(open.get() == Numbers{0, 1});
}

TEST_CASE("Many threads gather round after round", "[barriers]") {
  const SimulatedCluster workers(3, serve);
  std::vector<rpc::Future<bool>> threads;
  std::vector<rpc::Future<void>> untagged;
  for (int rank = 0; rank < 3; ++rank) {
    for (int series = 0; series < 8; ++series) {
      threads.push_back(rpc::rpc_async<&gather_rounds>(rank, series));
      untagged.push_back(rpc::rpc_async<&meet>(rank));
    }
  }
  CHECK(rpc::wait_all(threads) == std::vector(threads.size(), true));
  rpc::wait_all(untagged);
}

TEST_CASE("A meeting that cannot work is an error", "[barriers]") {
  const SimulatedCluster workers(3, serve);
  CHECK_FAILS(rpc::barrier({.members = {1, 2}}), rpc::UsageError, "worker0 is not among");
  CHECK_FAILS(rpc::barrier({.members = {0, "nobody"}}), rpc::UsageError, "'nobody'");
  CHECK_FAILS(rpc::barrier({.members = {0, 2}, .tag = "in vain", .timeout = 20ms}),
              rpc::TimeoutError, "barrier", "worker2");

  const std::vector others{rpc::rpc_async<&gather_text>(1), rpc::rpc_async<&gather_text>(2)};
  CHECK_FAILS(rpc::all_gather(int64_t{1}), rpc::ProtocolError, "string", "i64");
  for (const auto& other : others) {
    CHECK_FAILS(other.get(), rpc::RemoteError, "string", "i64");
  }
}

TEST_CASE("A barrier fails if a member stops without joining it", "[barriers][stopping]") {
  const int leaver = GENERATE(0, 2);
  SimulatedCluster workers(3);
  std::atomic<int> refused = 0;
  workers.on_each([&](rpc::Agent& agent) {
    if (agent.get_worker_info().rank != leaver) {
      const auto error = error_of<rpc::CancelledError>([&] { agent.barrier(); });
      refused += Mentions{agent.get_worker_info(leaver).name + " is stopping"}.match(error) ? 1 : 0;
    }
    agent.shutdown(kPatience);
  });
  CHECK(refused == 2);
}

}  // namespace
}  // namespace gathers
