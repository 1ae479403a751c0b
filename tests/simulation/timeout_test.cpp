#include "simulation/simulated_cluster.h"
#include "support/sleeper.h"

using namespace tensorcall::test;

namespace timeouts {
namespace {

at::Tensor large_after(Gate gate) {
  wait_at(gate);
  return torch::ones({1'000'000});
}

rpc::RRef<Tracked> reference_after(Gate gate) {
  wait_at(gate);
  return rpc::make_rref(std::make_shared<Tracked>(1));
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&Sleeper::after, &Sleeper::add, &large_after, &reference_after>()
      .add_constructor<Sleeper>();
}

TEST_CASE("A call without a timeout has the default of the moment when it is made", "[timeouts]") {
  SimulatedCluster workers(2, serve);
  const rpc::Agent& agent = workers[0];
  CHECK(agent.get_rpc_timeout() == 60s);
  const Gate gate = Gate::make();
  const auto patient = rpc::rpc_async<&value_after>(1, gate, 1);

  agent.set_rpc_timeout(30ms);
  CHECK(agent.get_rpc_timeout() == 30ms);
  CHECK_FAILS(rpc::rpc_sync<&wait_at>(1, gate), rpc::TimeoutError, "30 ms");
  const auto hasty = rpc::rpc_async<&value_after>(1, gate, 2);
  agent.set_rpc_timeout(60s);
  CHECK_FAILS(hasty.get(), rpc::TimeoutError, "30 ms");

  rpc::rpc_sync<&open_gate>(1, gate);
  CHECK(patient.get() == 1);
  CHECK_FAILS(agent.set_rpc_timeout(-1s), rpc::UsageError, "negative");
  CHECK(agent.get_rpc_timeout() == 60s);
}

TEST_CASE("A call's own timeout overrides the default, and zero is unlimited", "[timeouts]") {
  SimulatedCluster workers(2, serve);
  const rpc::Agent& agent = workers[0];
  const Gate gate = Gate::make();
  CHECK_FAILS(rpc::rpc_sync<&wait_at>({1, 20ms}, gate), rpc::TimeoutError, "20 ms");
  CHECK_FAILS(rpc::rpc_sync<&wait_at>({1, -1ms}, gate), rpc::UsageError, "negative");
  const auto sleeper = rpc::remote<Sleeper>(1);

  agent.set_rpc_timeout(10ms);
  const std::vector calls{rpc::rpc_async<&value_after>({1, 0s}, gate, 1),
                          rpc::rpc_async<&value_after>({1, 1h}, gate, 2),
                          rpc::rpc_async<&value_after>({1, rpc::Duration::max()}, gate, 3),
                          sleeper.with_timeout(0s).rpc_async<&Sleeper::after>(gate, 4)};
  agent.set_rpc_timeout(0s);
  const auto by_default = rpc::rpc_async<&value_after>(1, gate, 5);
  agent.set_rpc_timeout(60s);
  CHECK_FALSE(by_default.wait_for(100ms));

  rpc::rpc_sync<&open_gate>(1, gate);
  CHECK(rpc::wait_all(calls) == std::vector<int64_t>{1, 2, 3, 4});
  CHECK(by_default.get() == 5);
}

TEST_CASE("A call that overruns fails alone, and its late reply is harmless",
          "[timeouts][self_calls]") {
  SimulatedCluster workers(2, serve);
  const rpc::Agent& agent = workers[0];
  const int to = SELF_OR_PEER;
  const Gate gate = Gate::make();
  const auto bystander = rpc::rpc_async<&value_after>(to, gate, 1);
  const auto large = rpc::rpc_async<&large_after>({to, 200ms}, gate);
  const auto reference = rpc::rpc_async<&reference_after>({to, 200ms}, gate);
  const auto error =
      error_of<rpc::TimeoutError>([&] { rpc::rpc_sync<&value_after>({to, 200ms}, gate, 2); });
  CHECK(error.worker() == agent.get_worker_info(to).name);
  CHECK_THAT(error, (Mentions{"value_after", error.worker(), "200 ms"}));
  CHECK_THROWS_AS(large.get(), rpc::TimeoutError);
  CHECK_THROWS_AS(reference.get(), rpc::TimeoutError);

  rpc::rpc_sync<&open_gate>(to, gate);
  CHECK(bystander.get() == 1);
  CHECK(rpc::rpc_sync<&sum>(to, 1, 2) == 3);
  CHECK(all_references_end());
  CHECK_THROWS_AS(large.get(), rpc::TimeoutError);
}

TEST_CASE("A fetch that overruns fails alone", "[timeouts][self_calls]") {
  const SimulatedCluster workers(2, serve);
  const int owner = SELF_OR_PEER;
  const Gate gate = Gate::make();
  const auto number = rpc::remote<&value_after>(owner, gate, 7);
  CHECK_FAILS(number.to_here(20ms), rpc::TimeoutError, number.owner().name, "20 ms");
  CHECK_FAILS(number.with_timeout(20ms).to_here_async().get(), rpc::TimeoutError, "20 ms");
  rpc::rpc_sync<&open_gate>(owner, gate);
  CHECK(number.to_here() == 7);
}

TEST_CASE("A method call that overruns fails alone, and never starts if it was still queued",
          "[timeouts]") {
  const SimulatedCluster workers(2, serve);
  const Gate gate = Gate::make();
  const auto sleeper = rpc::remote<Sleeper>(0);
  const auto running = sleeper.rpc_async<&Sleeper::after>(gate, 1);
  CHECK_FAILS(sleeper.with_timeout(20ms).rpc_sync<&Sleeper::add>(10), rpc::TimeoutError,
              "Sleeper::add", "20 ms");
  const auto later = sleeper.rpc_async<&Sleeper::add>(100);
  CHECK_FALSE(later.wait_for(100ms));
  open_gate(gate);
  CHECK(running.get() == 1);
  CHECK(later.get() == 101);

  const Gate far_gate = Gate::make();
  const auto far = rpc::remote<Sleeper>(1);
  CHECK_FAILS(far.with_timeout(20ms).rpc_sync<&Sleeper::after>(far_gate, 0), rpc::TimeoutError,
              "worker1");
  rpc::rpc_sync<&open_gate>(1, far_gate);
  CHECK(far.rpc_sync<&Sleeper::add>(2) == 2);
}

TEST_CASE("The timeout of remote covers the delivery, not the work", "[timeouts]") {
  const SimulatedCluster workers(2, serve);
  const Gate gate = Gate::make();
  // To oneself, so that the delivery is over at once, however busy the machine.
  const auto number = rpc::remote<&value_after>({0, 200ms}, gate, 7);
  CHECK_FALSE(number.to_here_async().wait_for(300ms));
  CHECK(number.confirmed_by_owner());
  open_gate(gate);
  CHECK(number.to_here() == 7);
}

}  // namespace
}  // namespace timeouts
