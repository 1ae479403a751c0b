#include <future>

#include <tensorcall/autograd/contexts.h>
#include <tensorcall/rpc/agent_core.h>

#include "autograd/workers.h"

namespace tensorcall::test {
namespace {

using autograd::gradient;

void check_a_later_pass_works(const Context& context, int worker) {
  const Tensor x = leaf({1, 1});
  context.backward({rpc_sync<&weigh>(worker, x).sum()});
  CHECK(same(gradient(context.id(), x), values({2, 3})));
}

}  // namespace

TEST_CASE("Bad roots and unknown contexts are errors", "[backward_errors]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  const Tensor y = rpc_sync<&weigh>(1, x);
  CHECK_FAILS(context.backward({}), UsageError, "at least one root");
  CHECK_FAILS(context.backward({y.sum(), y}), UsageError, "root 1", "scalar", "[2]");
  CHECK_FAILS(context.backward({y.sum().to(torch::kComplexDouble)}), UsageError, "real scalar");
  CHECK_FAILS(context.backward({Tensor()}), UsageError, "undefined");
  CHECK_FAILS(context.backward({values({1})}), UsageError, "no graph");
  CHECK_FAILS(context.backward({leaf({1})}), UsageError, "no graph");
  CHECK_FAILS(context.backward({y.sum()}, false, -1s), UsageError, "timeout");
  for (const ContextId unknown : {ContextId{0}, context.id() + 1, ContextId{UINT64_MAX}}) {
    CHECK_FAILS(autograd::backward(unknown, {y.sum()}), UsageError, "not open");
    CHECK_FAILS(autograd::backward(unknown, make_rref(y.sum())), UsageError, "not open");
    CHECK_FAILS(gradient(unknown, x), UsageError, std::to_string(unknown), "not open");
  }
  context.backward({y.sum()});
  CHECK(same(gradient(context.id(), x), values({2, 3})));
}

TEST_CASE("A backward step that throws fails its own pass, with its text and worker",
          "[backward_errors]") {
  four_workers();
  const int culprit = GENERATE(0, 1, 2);
  const Tensor x = leaf({1, 1});
  const Context context;
  const Tensor sound = rpc_sync<&weigh>(culprit, x);
  const Tensor trapped = rpc_sync<&booby_trap>(culprit, rpc_sync<&weigh>(3, x));
  const Tensor loss = rpc_sync<&weigh>(1, trapped).sum();

  const auto error = error_of<RemoteError>([&] { context.backward({loss}); });
  CHECK(error.worker() == "worker" + std::to_string(culprit));
  CHECK(error.message() == "the trap went off");
  CHECK(error.type() == "std::out_of_range");
  CHECK_THAT(error, Mentions({"MulBackward"}));
  context.backward({sound.sum()});
  CHECK(same(gradient(context.id(), x), values({2, 3})));
}

TEST_CASE("A weight that changed before the backward pass is an error that explains the race",
          "[backward_errors][step_lock]") {
  four_workers();
  const Context context;
  const Tensor loss = rpc_sync<&weigh>(1, leaf({1, 1})).sum();
  rpc_sync<&step_weight>(1);
  CHECK_FAILS(context.backward({loss}), RemoteError, "worker1", "inplace operation",
              "another's optimizer step");
}

TEST_CASE("Anomaly detection finds the node that made a NaN",
          "[custom_backward][backward_errors]") {
  four_workers();
  const Context context;
  const Tensor loss = rpc_sync<&weigh>(1, leaf({-1, 1}).sqrt()).sum();
  torch::autograd::AnomalyMode::set_enabled(true);
  CHECK_FAILS(context.backward({loss}), RemoteError, "SqrtBackward", "nan");
  torch::autograd::AnomalyMode::set_enabled(false);
}

TEST_CASE("A pass that overruns times out alone", "[backward_errors][timeouts]") {
  four_workers();
  const Context context;
  const Gate gate = Gate::make();
  const Tensor loss = rpc_sync<&gated>(1, leaf({1, 1}), gate).sum();
  CHECK_FAILS(context.backward({loss}, false, 100ms), TimeoutError, "100 ms", "worker1");
  check_a_later_pass_works(context, 1);
  open_gate(gate);
  check_a_later_pass_works(context, 1);
}

TEST_CASE("Libtorch's own backward cannot cross a call", "[limits]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  // The local path alone would give `grad` an answer, and a wrong one.
  const Tensor loss = (rpc_sync<&weigh>(1, x) + x).sum();
  CHECK_FAILS(loss.backward({}, true), UsageError, "context's backward()");
  CHECK_FAILS(torch::autograd::grad({loss}, {x}, {}, true), UsageError, "context's backward()");
  CHECK_FAILS(torch::autograd::grad({loss}, {x}, {}, true, /*create_graph=*/true), UsageError,
              "Second derivatives");
}

TEST_CASE("A second derivative that stays on one worker works", "[limits]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  const Tensor y = rpc_sync<&weigh>(1, x);
  const Tensor slope = torch::autograd::grad({y.pow(3).sum()}, {y}, {}, true, true)[0];
  context.backward({slope.sum()});
  CHECK(same(gradient(context.id(), x), 6 * x * weight().square()));
}

TEST_CASE("A graph cannot lead into another context", "[limits]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  Tensor carried;
  RRef<Tensor> carried_there;
  {
    const Context earlier;
    carried = rpc_sync<&weigh>(1, x);
    carried_there = remote<&weigh>(1, x);
    carried_there.to_here();
  }
  const Context context;
  CHECK_FAILS(context.backward({carried.sum()}), UsageError, "worker0", "another autograd context");
  CHECK_FAILS(context.backward({carried_there.to_here().sum()}), UsageError, "worker1",
              "another autograd context");
  context.backward({(carried.detach() * x).sum()});
  CHECK(same(gradient(context.id(), x), carried));
}

TEST_CASE("A tensor that crosses outside any context is a leaf", "[limits]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Tensor y = rpc_sync<&weigh>(1, x);
  const Context context;
  context.backward({y.sum()});
  CHECK(same(gradient(context.id(), y), values({1, 1})));
  CHECK_FALSE(gradient(context.id(), x).defined());
}

TEST_CASE("A pass fails when its context closes or its agent stops", "[contexts]") {
  LocalCluster workers(3, serve_autograd);
  auto context = std::make_unique<Context>(workers[2]);
  const Gate gate = Gate::make();
  const Tensor loss = rpc_sync<&gated>(1, leaf({1, 1}), gate).sum();
  auto pass = std::async(std::launch::async, [&, id = context->id()] {
    const autograd::Scope joined(workers[2], id);
    autograd::backward(id, {loss});
  });
  REQUIRE(reached_here(gate));
  SECTION("closed") {
    context.reset();
    CHECK_FAILS(pass.get(), CancelledError, "closed during the pass");
  }
  SECTION("stopped") {
    workers[2].shutdown_now();
    CHECK_FAILS(pass.get(), CancelledError, "worker2", "stopped");
  }
  open_gate(gate);
  CHECK(no_contexts_left(workers));
}

TEST_CASE("A worker that alone has lost a context's opener fails, and does not cut the graph",
          "[backward_errors][heartbeats]") {
  LocalCluster workers(3, serve_autograd);
  // As a partition between the two leaves it. No message has reached worker2 yet.
  detail::AgentCore& cut_off = detail::core_of(workers[2]);
  cut_off.members().mark_lost(0, "it is silent");
  cut_off.contexts().on_peer_lost(0);
  {
    const Context context(workers[0]);
    CHECK_FAILS(rpc_sync<&relay>(1, leaf({1, 1}), std::vector{2}), RemoteError,
                "context is closed on worker2", "worker0 was lost");
  }
  workers.on_each([](Agent& agent) { agent.shutdown_now(); });
}

TEST_CASE("A gradient that is too large to send fails the pass", "[backward_errors]") {
  LocalCluster workers(2, [](Setup& worker) {
    serve_autograd(worker);
    worker.options.limits.max_message_bytes = 1 << 20;
  });
  const Tensor x = torch::zeros({1 << 18}, torch::kFloat64).to_sparse().requires_grad_();
  const Context context(workers[0]);
  const Tensor y = rpc_sync<&double_all>(1, Bundle{x, {}, {}}).plain;
  const Tensor loss = y.to_dense(std::nullopt, /*masked_grad=*/false).sum();
  CHECK_FAILS(context.backward({loss}), UsageError, "max_message_bytes");
}

TEST_CASE("A gradient that nearly fills a message is sent apart from the marks", "[backward]") {
  static constexpr Function<"failures.twice", Tensor(Tensor)> twice;
  LocalCluster workers(2, [](Setup& worker) {
    worker.registry.add<twice>([](const Tensor& x) { return 2 * x; });
    worker.options.limits.max_message_bytes = 4096;
  });
  const Tensor x = torch::ones({450}, torch::kFloat64).requires_grad_();
  // Marks wait only briefly for a gradient to join them, and a first pass is slow.
  for (int pass = 0; pass < 5; ++pass) {
    const Context context(workers[0]);
    Tensor loss = torch::zeros({}, torch::kFloat64);
    for (int call = 0; call < 200; ++call) {
      loss = loss + rpc_sync<twice>(1, x).sum();
    }
    context.backward({loss});
    CHECK(gradient(context.id(), x).equal(torch::full_like(x, 400)));
  }
}

TEST_CASE("A worker that cannot send its last gradient fails the pass, though its nodes have run",
          "[backward_errors]") {
  static constexpr Function<"failures.dense_sum", Tensor(Tensor)> dense_sum;
  LocalCluster workers(2, [](Setup& worker) {
    worker.registry.add<dense_sum>(
        [](const Tensor& x) { return x.to_dense(std::nullopt, /*masked_grad=*/false).sum(); });
    worker.options.limits.max_message_bytes = 1 << 14;
  });
  const Tensor x = torch::zeros({1 << 12}, torch::kFloat64).to_sparse().requires_grad_();
  const Context context(workers[0]);
  const Tensor loss = rpc_sync<dense_sum>(1, x);
  CHECK_FAILS(context.backward({loss}), Error, "worker1", "max_message_bytes");
}

TEST_CASE("A pass needs no more than one handler thread on each worker", "[backward]") {
  LocalCluster workers(2, [](Setup& worker) {
    serve_autograd(worker);
    worker.options.num_worker_threads = 1;
    worker.options.max_threads = 1;
  });
  const Tensor x = leaf({1, 1});
  const Context context(workers[0]);
  Tensor y = x;
  for (int i = 0; i < 20; ++i) {
    y = rpc_sync<&weigh>(1, y);
  }
  context.backward({y.sum()});
  CHECK(same(gradient(context.id(), x), weight().pow(20)));
}

}  // namespace tensorcall::test
