#include <atomic>
#include <future>

#include <tensorcall/autograd/autograd.h>

#include "support/probes.h"

using namespace tensorcall::test;

namespace pressure {
namespace {

constexpr uint64_t kWindow = uint64_t{1} << 20U;
// A message counts as at least 4 KiB.
constexpr int kSmallCallsInWindow = kWindow / 4096;
constexpr int64_t kQuarterWindowOfFloats = kWindow / 4 / sizeof(float);

rpc::Future<void> take_later(Gate gate, const at::Tensor& /*load*/) {
  return pass_later(gate);
}

std::atomic<int> replies_made = 0;
at::Tensor large_reply() {
  ++replies_made;
  return torch::ones({kQuarterWindowOfFloats});
}

int64_t sum_on(int rank) {
  return rpc::remote<&sum>(rank, rpc::rpc_sync<&sum>(rank, 0, 1), 2).to_here();
}

at::Tensor twice(const at::Tensor& x) {
  return 2 * x;
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&take_later, &large_reply, &sum_on, &twice>();
  worker.options.limits.max_queued_bytes = kWindow;
  worker.options.num_worker_threads = 2;
}

std::vector<rpc::Future<void>> fill_window(const rpc::Agent& agent, int to, Gate gate, bool large) {
  const at::Tensor load = torch::zeros({large ? kQuarterWindowOfFloats : 1});
  std::vector<rpc::Future<void>> calls(large ? 4 : kSmallCallsInWindow);
  std::ranges::generate(calls, [&] { return agent.rpc_async<&take_later>(to, gate, load); });
  REQUIRE(reached_here(gate, std::ssize(calls)));
  return calls;
}

TEST_CASE("A pass ends though its gradients fill the windows both ways many times",
          "[flow_control]") {
  constexpr int kCalls = 32;
  LocalCluster workers(2, serve);
  const int to = SELF_OR_PEER;
  const at::Tensor x = torch::ones({2 * kQuarterWindowOfFloats}).requires_grad_();
  const rpc::autograd::Context context(workers[0]);
  std::vector<at::Tensor> results(kCalls);
  std::ranges::generate(results, [&] { return workers[0].rpc_sync<&twice>(to, x); });
  context.backward({at::stack(results).sum()});
  CHECK(rpc::autograd::gradient(context.id(), x).equal(torch::full_like(x, 2 * kCalls)));
}

TEST_CASE("A caller that outruns its callee waits for room, and is refused at its deadline",
          "[flow_control]") {
  LocalCluster workers(2, serve);
  const int to = SELF_OR_PEER;
  const bool large = GENERATE(false, true);
  const at::Tensor load = torch::zeros({large ? kQuarterWindowOfFloats : 1});
  const Gate gate = Gate::make();
  const auto calls = fill_window(workers[0], to, gate, large);

  CHECK_FAILS(workers[0].rpc_async<&take_later>({to, 20ms}, gate, load).get(), rpc::OverloadedError,
              "take_later", "max_queued_bytes");
  CHECK_FAILS(workers[0].remote<&take_later>({to, 20ms}, gate, load).to_here(),
              rpc::OverloadedError, "max_queued_bytes");
  auto patient =
      std::async(std::launch::async, [&] { workers[0].rpc_sync<&take_later>(to, gate, load); });
  CHECK(patient.wait_for(50ms) == std::future_status::timeout);
  CHECK(arrivals(gate) == std::ssize(calls));
  CHECK(workers[0].stats().pending_calls == calls.size());

  open_gate(gate);
  rpc::wait_all(calls);
  patient.get();
}

TEST_CASE("While a window is full, all else flows", "[flow_control][traffic]") {
  LocalCluster workers(2, serve);
  auto object = workers[0].remote<Tracked>(1, 5);
  CHECK(object.rpc_sync<&Tracked::value>() == 5);
  const Gate large_gate = Gate::make();
  const auto large_calls = fill_window(workers[0], 1, large_gate, true);
  CHECK(workers[0].rpc_sync<&sum>(1, 1, 2) == 3);

  // The calls so far, which have yet to be credited, make up the rest of the window.
  const Gate gate = Gate::make();
  for (int i = 0; i < kSmallCallsInWindow - 3; ++i) {
    workers[0].rpc_async<&pass_later>(1, gate);
  }
  CHECK_THROWS_AS(workers[0].rpc_sync<&sum>({1, 20ms}, 1, 2), rpc::OverloadedError);

  CHECK(workers[1].rpc_sync<&sum>(0, 1, 2) == 3);
  CHECK(workers[1].rpc_sync<&sum_on>(0, 1) == 3);
  object = {};
  CHECK(eventually([] { return live_objects() == 0; }));
  workers.on_each([](rpc::Agent& agent) { agent.barrier(); });
  open_gate(gate);
  open_gate(large_gate);
  rpc::wait_all(large_calls);
}

TEST_CASE("Many windows' worth of calls and replies get through", "[flow_control]") {
  LocalCluster workers(2, serve);
  std::vector<rpc::Future<int64_t>> sums;
  std::vector<rpc::Future<at::Tensor>> tensors;
  std::vector<int64_t> expected;
  for (int i = 0; i < 10 * kSmallCallsInWindow; ++i) {
    sums.push_back(workers[0].rpc_async<&sum>(1, i, 1));
    expected.push_back(i + 1);
    if (i % 64 == 0) {
      tensors.push_back(workers[0].rpc_async<&large_reply>(1));
    }
  }
  CHECK(rpc::wait_all(sums) == expected);
  CHECK(torch::stack(rpc::wait_all(tensors)).eq(1).all().item<bool>());
}

TEST_CASE("A callee stops making replies that its caller does not take", "[flow_control]") {
  const rpc::Promise<void> release;
  LocalCluster workers(2, [&](Setup& worker) {
    serve(worker);
    worker.wrap = tamper([hold = release.get_future()](int, const Message& message) {
      return message.header.service == ServiceId::Client ? Fate{.hold = hold} : Fate{};
    });
  });
  replies_made = 0;
  std::vector<rpc::Future<at::Tensor>> calls(40);
  std::ranges::generate(calls, [&] { return workers[0].rpc_async<&large_reply>(1); });
  // Four fill the window, and the other thread may have started one more by then.
  REQUIRE(eventually([] { return replies_made >= 4; }));
  CHECK_FALSE(eventually([] { return replies_made > 5; }, 100ms));
  release.set_value();
  CHECK(rpc::wait_all(calls).size() == 40);
}

TEST_CASE("A caller that waits for room is freed by the end of either worker", "[flow_control]") {
  LocalCluster workers(2, serve);
  const Gate gate = Gate::make();
  fill_window(workers[0], 1, gate, false);
  auto waiting = std::async(std::launch::async, [&] { workers[0].rpc_sync<&sum>({1, 0s}, 1, 2); });
  CHECK(waiting.wait_for(20ms) == std::future_status::timeout);
  workers[GENERATE(0, 1)].shutdown_now();
  CHECK_THROWS_AS(waiting.get(), rpc::Error);
  open_gate(gate);
}

}  // namespace
}  // namespace pressure
