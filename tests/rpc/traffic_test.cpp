// Which way a message goes, by its size.

#include <fstream>

#include "support/probes.h"

using namespace tensorcall::test;

namespace ways {
namespace {

at::Tensor echo(at::Tensor x) {
  return x;
}
void swallow(Gate gate, at::Tensor /*x*/) {
  pass_later(gate);
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&echo, &swallow>();
}

ProcessCluster& group() {
  torch::manual_seed(1);
  return shared_cluster(2, serve);
}

bool uses_shortcuts() {
  return !uses_process_group() && !pipes_everything() && allows_shortcuts();
}

bool reads_in_place() {
  int scope = 0;
  std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> scope;
  if (scope != 0 && uses_shortcuts()) {
    SKIP("whether one worker may read another is up to Yama here");
  }
  return uses_shortcuts();
}

TEST_CASE("On one host small calls go through shared memory, unless told not to", "[traffic]") {
  const rpc::Agent& agent = group().agent();
  stats_of(1);  // Those before the link is open are not counted.
  const uint64_t before = agent.stats().traffic.ring_messages;
  stats_of(1);
  CHECK((agent.stats().traffic.ring_messages > before) == uses_shortcuts());
}

TEST_CASE("On one host tensors of middling size are read in place, a few at a time", "[traffic]") {
  const rpc::Agent& agent = group().agent();
  const bool is_expected = reads_in_place();
  const at::Tensor middling = torch::rand({1 << 18});
  const uint64_t before = agent.stats().traffic.direct_bytes;
  std::vector<rpc::Future<at::Tensor>> echoes(16);
  int next = 0;
  std::ranges::generate(echoes, [&] { return rpc::rpc_async<&echo>(1, middling + next++); });
  for (int i = 0; i < next; ++i) {
    CHECK(echoes[i].get().equal(middling + i));
  }
  CHECK((agent.stats().traffic.direct_bytes > before) == is_expected);
}

TEST_CASE("Large tensors go beside the link, through TensorPipe unless they are read in place",
          "[traffic]") {
  needs_tensorpipe_backend();
  const rpc::Agent& agent = group().agent();
  REQUIRE(all_references_end());
  const auto bulk_bytes_of_echo = [&](const at::Tensor& x) {
    const auto bytes_of = [](const rpc::Stats& stats) {
      return reads_in_place() ? stats.traffic.direct_bytes : stats.traffic.pipe_bytes;
    };
    const uint64_t callee_before = bytes_of(stats_of(1));
    const uint64_t before = bytes_of(agent.stats());
    rpc::rpc_sync<&echo>(1, x);
    const uint64_t sent = bytes_of(agent.stats()) - before;
    return std::pair(sent, bytes_of(stats_of(1)) - callee_before);
  };

  const at::Tensor large = torch::rand({1 << 20});
  const auto [large_out, large_back] = bulk_bytes_of_echo(large);
  CHECK(large_out >= large.nbytes());
  CHECK(large_back >= large.nbytes());

  const uint64_t link_messages = agent.stats().traffic.link_messages;
  const at::Tensor small = torch::rand({1000});
  const auto [small_out, small_back] = bulk_bytes_of_echo(small);
  if (pipes_everything()) {
    CHECK(small_out >= small.nbytes());
    CHECK(small_back >= small.nbytes());
    CHECK(agent.stats().traffic.link_messages == 0);
  } else {
    CHECK(small_out == 0);
    CHECK(small_back == 0);
    CHECK(agent.stats().traffic.link_messages > link_messages);
  }
}

TEST_CASE("Between hosts a tensor of middling size goes on the link", "[traffic]") {
  const rpc::Agent& agent = group().agent();
  const at::Tensor middling = torch::rand({1 << 18});
  stats_of(1);  // It opens the link.
  const uint64_t before = agent.stats().traffic.link_bytes;
  CHECK(rpc::rpc_sync<&echo>(1, middling).equal(middling));
  CHECK((agent.stats().traffic.link_bytes - before >= middling.nbytes()) ==
        (!uses_process_group() && !pipes_everything() && !allows_shortcuts()));
}

TEST_CASE("A small call overtakes large transfers to the same peer", "[traffic]") {
  if (pipes_everything() || uses_process_group()) {
    SKIP("all calls share one way");
  }
  static constexpr int kTransfers = 16;
  static constexpr int64_t kBytes = 64 << 20;
  ProcessCluster cluster(2, [](Setup& worker) {
    serve(worker);
    // A paused callee gives no room back, not even that of the first call.
    worker.options.limits.max_queued_bytes = kBytes * kTransfers * 2;
  });
  const Process& callee = cluster.process(1);
  const at::Tensor large = torch::zeros({kBytes}, at::kByte);
  rpc::rpc_sync<&swallow>(1, Gate::make(), large);
  const Gate gate = Gate::make();

  // With the callee paused, all of them are under way before the small call, however fast they are.
  callee.pause();
  std::vector<rpc::Future<void>> transfers;
  transfers.reserve(kTransfers);
  for (int i = 0; i < kTransfers; ++i) {
    // Copies could take so long that the paused callee would count as lost.
    transfers.push_back(rpc::rpc_async<&swallow>(1, gate, rpc::borrow(large)));
  }
  const auto arrived_before_small_call = rpc::rpc_async<&arrivals>(1, gate);
  callee.resume();

  CHECK(arrived_before_small_call.get() < kTransfers / 2);
  rpc::wait_all(transfers);
}

}  // namespace
}  // namespace ways
