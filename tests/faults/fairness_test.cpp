#include "support/probes.h"

using namespace tensorcall::test;

namespace fairness {
namespace {

constexpr uint64_t kWindow = uint64_t{1} << 20U;

std::atomic<int64_t> served = 0;

int64_t take_number() {
  return ++served;
}
at::Tensor large_reply() {
  ++served;
  return torch::ones({kWindow / 4 / sizeof(float)});
}
rpc::Future<at::Tensor> large_reply_later(Gate gate) {
  co_await pass_later(gate);
  co_return large_reply();
}

struct Shop {
  void close_until(Gate gate) const { occupy(gate); }
  int64_t number() const { return take_number(); }
  at::Tensor weights() const { return large_reply(); }
};

using ShopRef = rpc::RRef<Shop>;

int64_t number_at(ShopRef shop) {
  return shop.rpc_sync<&Shop::number>();
}

int64_t successor(rpc::RRef<int64_t> previous) {
  return previous.to_here() + 1;
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&take_number, &large_reply, &large_reply_later, &number_at, &successor>()
      .add<&Shop::close_until, &Shop::number, &Shop::weights>()
      .add_constructor<Shop>();
  worker.options.rpc_timeout = kPatience;
}

uint64_t queued_on(const rpc::Agent& agent, int caller) {
  return agent.stats().peers.at(caller).handled.queued;
}

TEST_CASE("One caller's backlog at an object does not starve another's call", "[fairness]") {
  LocalCluster workers(3, serve);
  const auto shop = workers[0].remote<Shop>(1);
  const Gate gate = Gate::make();
  served = 0;
  shop.rpc_async<&Shop::close_until>(gate);
  REQUIRE(reached_here(gate));
  for (int i = 0; i < 200; ++i) {
    shop.rpc_async<&Shop::number>();
  }
  REQUIRE(eventually([&] { return queued_on(workers[1], 0) == 200; }));
  const auto single = workers[0].rpc_async<&number_at>(2, shop);
  REQUIRE(eventually([&] { return queued_on(workers[1], 2) == 1; }));
  // The call counts as queued a moment before it is at the object. The next message comes after
  // that.
  workers[2].rpc_sync<&sum>(1, 1, 2);
  open_gate(gate);
  CHECK(single.get() <= 2);
}

TEST_CASE("One caller's backlog in the pool does not starve another's call", "[fairness]") {
  LocalCluster workers(3, [](Setup& worker) {
    serve(worker);
    worker.options.num_worker_threads = 1;
  });
  const Gate gate = Gate::make();
  served = 0;
  workers[0].rpc_async<&occupy>(1, gate);
  REQUIRE(reached_here(gate));
  for (int i = 0; i < 200; ++i) {
    workers[0].rpc_async<&take_number>(1);
  }
  REQUIRE(eventually([&] { return workers[1].stats().queued_tasks == 200; }));
  const auto single = workers[2].rpc_async<&take_number>(1);
  REQUIRE(eventually([&] { return workers[1].stats().queued_tasks == 201; }));
  open_gate(gate);
  CHECK(single.get() <= 2);
}

TEST_CASE("A caller whose handlers have taken all the threads keeps no other caller out",
          "[fairness]") {
  LocalCluster workers(3, [](Setup& worker) {
    serve(worker);
    worker.options.num_worker_threads = 1;
    worker.options.max_threads = 4;
  });
  const Gate gate = Gate::make();
  for (int i = 0; i < 10; ++i) {
    workers[0].rpc_async<&wait_at>(1, gate);
  }
  REQUIRE(reached_here(gate, 4));
  CHECK(workers[2].rpc_async<&sum>(1, 1, 2).wait_for(kPatience / 2));
  open_gate(gate);
}

TEST_CASE("The reserve serves one call after another of a caller that has no other", "[fairness]") {
  LocalCluster workers(3, [](Setup& worker) {
    serve(worker);
    worker.options.num_worker_threads = 1;
    worker.options.max_threads = 1;
  });
  const Gate blocker = Gate::make();
  const Gate first = Gate::make();
  workers[0].rpc_async<&wait_at>(1, blocker);
  REQUIRE(reached_here(blocker));
  workers[2].rpc_async<&wait_at>(1, first);
  const auto second = workers[2].rpc_async<&sum>(1, 1, 2);
  REQUIRE(reached_here(first));
  REQUIRE(eventually([&] { return workers[1].stats().queued_tasks == 1; }));
  open_gate(first);
  CHECK(second.wait_for(kPatience / 2));
  open_gate(blocker);
}

TEST_CASE("Replies from many objects stay within the window of a caller that takes none",
          "[fairness]") {
  const rpc::Promise<void> thaw;
  LocalCluster workers(2, [&](Setup& worker) {
    serve(worker);
    worker.options.limits.max_queued_bytes = kWindow;
    worker.options.num_worker_threads = 1;
    worker.wrap = tamper([hold = thaw.get_future()](int, const Message& message) {
      return message.blobs.empty() ? Fate{} : Fate{.hold = hold};
    });
  });
  std::vector<ShopRef> shops(20);
  for (ShopRef& shop : shops) {
    shop = workers[0].remote<Shop>(1);
    number_at(shop);
  }
  const Gate gate = Gate::make();
  workers[0].rpc_async<&occupy>(1, gate);
  REQUIRE(reached_here(gate));
  served = 0;
  std::vector<rpc::Future<at::Tensor>> replies;
  std::ranges::transform(shops, std::back_inserter(replies),
                         [](const ShopRef& shop) { return shop.rpc_async<&Shop::weights>(); });
  REQUIRE(eventually([&] { return workers[1].stats().queued_tasks == 20; }));
  open_gate(gate);
  REQUIRE(eventually([&] { return workers[1].stats().queued_tasks == 0; }));
  CHECK(served <= 4);
  thaw.set_value();
  CHECK(rpc::wait_all(replies).size() == 20);
}

TEST_CASE("A caller that takes no replies holds up no other caller", "[fairness]") {
  const rpc::Promise<void> thaw;
  LocalCluster workers(3, [&](Setup& worker) {
    serve(worker);
    worker.options.limits.max_queued_bytes = kWindow;
    worker.options.num_worker_threads = 2;
    worker.wrap = tamper([hold = thaw.get_future()](int to, const Message& message) {
      return to == 0 && !message.blobs.empty() ? Fate{.hold = hold} : Fate{};
    });
  });
  const auto shop = workers[0].remote<Shop>(1);
  const Gate gate = Gate::make();
  const int form = GENERATE(0, 1, 2);
  CAPTURE(form);
  served = 0;
  std::vector<rpc::Future<at::Tensor>> replies(40);
  std::ranges::generate(replies, [&] {
    return form == 0   ? shop.rpc_async<&Shop::weights>()
           : form == 1 ? workers[0].rpc_async<&large_reply>(1)
                       : workers[0].rpc_async<&large_reply_later>(1, gate);
  });
  REQUIRE(reached_here(gate, form == 2 ? 40 : 0));
  open_gate(gate);
  REQUIRE(eventually([] { return served >= 4; }));

  CHECK(workers[0].rpc_async<&number_at>(2, shop).wait_for(kPatience / 2));
  CHECK(workers[2].rpc_async<&sum>(1, 1, 2).wait_for(kPatience / 4));
  CHECK((form == 2 || served <= 7));
  thaw.set_value();
  CHECK(rpc::wait_all(replies).size() == 40);
}

TEST_CASE(
    "A chain of values, each made from the one before, may be longer than the pool has threads",
    "[fairness]") {
  LocalCluster workers(3, [](Setup& worker) {
    serve(worker);
    worker.options.num_worker_threads = 2;
    worker.options.max_threads = 8;
  });
  const Gate gate = Gate::make();
  auto last = workers[0].remote<&value_after>(2, gate, 0);
  for (int i = 0; i < 200; ++i) {
    last = workers[0].remote<&successor>(1 + i % 2, last);
  }
  REQUIRE(eventually([&] {
    return workers[1].stats().live_threads >= 8 && workers[2].stats().live_threads >= 8;
  }));
  open_gate(gate);
  CHECK(last.to_here() == 200);
}

}  // namespace
}  // namespace fairness
