// Autograd contexts and passes when workers die or messages are lost.

#include <future>
#include <random>

#include <tensorcall/autograd/autograd.h>

#include "autograd/tensors.h"
#include "simulation/simulated_cluster.h"
#include "support/probes.h"

namespace tensorcall::test::contexts {
namespace {

using autograd::Context;
using autograd::ContextId;

Tensor weigh(Tensor x) {
  return x * leaf({2, 3});
}

/// Weighs `x` on this worker and then on each of the route's, in nested calls.
Tensor relay(Tensor x, std::vector<int> route) {
  if (route.empty()) {
    return weigh(x);
  }
  return rpc_sync<&relay>(route[0], weigh(x), std::vector(route.begin() + 1, route.end()));
}

/// Twice `x`. Its backward step waits at the gate on worker0.
Tensor gated(Tensor x, Gate gate) {
  Tensor y = x * 2;
  y.register_hook([gate](const Tensor&) { rpc_sync<&occupy>(0, gate); });
  return y;
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&weigh, &relay, &gated>();
}

bool no_contexts_left(SimulatedCluster& workers) {
  return eventually([&] {
    size_t open = 0;
    for (int rank = 0; rank < workers.size(); ++rank) {
      open += workers[rank].stats().autograd_contexts;
    }
    return open == 0;
  });
}

bool is_open_on(const Agent& agent, ContextId id) {
  try {
    const autograd::Scope joined(agent, id);
    return true;
  } catch (const UsageError&) {
    return false;
  }
}

TEST_CASE("Dropped, repeated and delayed releases neither leak a context nor close one early",
          "[lost_messages][contexts]") {
  std::atomic<int> dropped = 0;
  SimulatedCluster workers(3, [&](Setup& worker) {
    serve(worker);
    worker.wrap =
        tamper([&, random = std::mt19937(worker.rank)](int, const Message& message) mutable {
          if (message.header.service != ServiceId::Notices) {
            return Fate{};
          }
          const int copies = static_cast<int>(random() % 3);
          dropped += static_cast<int>(copies == 0);
          return Fate{.copies = copies, .delay = std::chrono::milliseconds(random() % 5)};
        });
  });
  const Tensor x = leaf({1, 1});
  const auto forward = [&] { return rpc_sync<&relay>(1, x, std::vector{2}).sum(); };
  {
    const Context lasting(workers[0]);
    const Tensor loss = forward();
    const auto come_and_go = [&] {
      for (int round = 0; round < 50; ++round) {
        const Context passing(workers[0]);
        passing.backward({forward()});
      }
    };
    std::async(std::launch::async, come_and_go).get();
    for (int rank = 0; rank < 3; ++rank) {
      CHECK(eventually([&] { return workers[rank].stats().autograd_contexts == 1; }));
      CHECK(is_open_on(workers[rank], lasting.id()));
    }
    lasting.backward({loss});
    CHECK(same(autograd::gradient(lasting.id(), x), values({4, 9})));
  }
  CHECK(no_contexts_left(workers));
  CHECK(dropped > 0);
}

TEST_CASE("The contexts of a worker that dies are reclaimed", "[peer_loss][contexts]") {
  SimulatedCluster workers(3, serve);
  const Context context(workers[1]);
  rpc_sync<&relay>(2, leaf({1, 1}), std::vector{0});
  REQUIRE(workers[0].stats().autograd_contexts == 1);
  REQUIRE(workers[2].stats().autograd_contexts == 1);
  workers.kill(1);
  CHECK(no_contexts_left(workers));
}

TEST_CASE("A context closes beyond a worker that died", "[peer_loss][contexts]") {
  SimulatedCluster workers(3, serve);
  {
    const Context context;
    rpc_sync<&relay>(1, leaf({1, 1}), std::vector{2});
    workers.kill(1);
  }
  CHECK(no_contexts_left(workers));
}

TEST_CASE("A pass through a worker that has died fails", "[backward_errors]") {
  SimulatedCluster workers(4, serve);
  const Context context;
  const Tensor direct = rpc_sync<&weigh>(2, leaf({1, 1}));
  const Tensor nested = rpc_sync<&relay>(1, leaf({1, 1}), std::vector{2});
  workers.kill(2);
  CHECK(error_of<PeerLostError>([&] { context.backward({nested.sum()}); }).worker() == "worker2");
  CHECK(error_of<PeerLostError>([&] { context.backward({direct.sum()}); }).worker() == "worker2");
  const Tensor x = leaf({1, 1});
  context.backward({rpc_sync<&weigh>(1, x).sum()});
  CHECK(same(autograd::gradient(context.id(), x), values({2, 3})));

  const Gate gate = Gate::make();
  const Tensor loss = rpc_sync<&gated>(3, leaf({1, 1}), gate).sum();
  auto pass = std::async(std::launch::async, [&] { context.backward({loss}); });
  REQUIRE(reached_here(gate));
  workers.kill(3);
  CHECK_FAILS(pass.get(), PeerLostError, "worker3");
  open_gate(gate);
}

}  // namespace
}  // namespace tensorcall::test::contexts
