#include "support/sleeper.h"

using namespace tensorcall::test;

namespace faults {
namespace {

int64_t count_elements(at::Tensor x) {
  return x.numel();
}
int64_t fetch_number(rpc::RRef<int64_t> number) {
  return number.to_here();
}
std::string name_of(int rank) {
  return rpc::rpc_sync<&own_name>(rank);
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&Sleeper::after, &Sleeper::add, &count_elements, &fetch_number, &name_of>()
      .add_constructor<Sleeper>();
}

TEST_CASE("When a peer dies, pending and later calls to it fail and the rest carry on",
          "[peer_loss]") {
  ProcessCluster cluster(3, serve);
  const Gate gate = Gate::make();
  const at::Tensor large = torch::zeros({16'000'000});
  const auto sleeper = rpc::remote<Sleeper>(1);
  const auto number = rpc::remote<&value_after>(1, gate, 1);
  const std::vector pending{rpc::rpc_async<&value_after>({1, 0s}, gate, 1),
                            sleeper.rpc_async<&Sleeper::after>(gate, 1), number.to_here_async()};
  REQUIRE(reached(1, gate, 3));
  cluster.process(1).pause();
  const auto transfer = rpc::rpc_async<&count_elements>(1, large);
  cluster.kill(1);

  for (const auto& future : pending) {
    CHECK(error_of<rpc::PeerLostError>([&] { future.get(); }).worker() == "worker1");
  }
  CHECK_FAILS(transfer.get(), rpc::PeerLostError, "count_elements", "worker1 was lost");
  for (const Form form : kForms) {
    CHECK_FAILS(call<&sum>(form, 1, 1, 2), rpc::PeerLostError, "worker1");
    CHECK_FAILS(call<&count_elements>(form, 1, large), rpc::PeerLostError, "worker1");
    CHECK_FAILS(call_method<&Sleeper::add>(form, sleeper, 1), rpc::PeerLostError, "worker1");
    CHECK(call<&count_elements>(form, 2, large) == large.numel());
  }
  // worker2 has never spoken to the dead one.
  CHECK_FAILS(rpc::rpc_sync<&fetch_number>(2, number), rpc::RemoteError, "PeerLostError",
              "worker1");
  CHECK_FAILS(rpc::rpc_sync<&name_of>(2, 1), rpc::RemoteError, "PeerLostError", "worker1");
  CHECK_FAILS(rpc::barrier(), rpc::Error, "barrier");
  CHECK(eventually([&] { return cluster.agent().stats().pending_calls == 0; }));
}

}  // namespace
}  // namespace faults
