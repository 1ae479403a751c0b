// What libtorch's own autograd offers, across calls: hooks, custom functions and sparse gradients.

#include <torch/csrc/autograd/engine.h>

#include <tensorcall/autograd/tape.h>

#include "autograd/workers.h"

namespace tensorcall::test {
namespace {

using autograd::gradient;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Passes its input on, and sends back ten times the gradient times the input.
struct Amplify : torch::autograd::Function<Amplify> {
  static Tensor forward(AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return x.clone();
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {10 * gradients[0] * context->get_saved_variables()[0]};
  }
};

/// `weigh` on worker1, which keeps no graph and does the call again in the backward pass.
struct Recompute : torch::autograd::Function<Recompute> {
  static Tensor forward(AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return rpc_sync<&weigh>(1, x);
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const torch::AutoGradMode on(true);
    const ContextId id = autograd::current_context().value();
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    autograd::backward(id, {(rpc_sync<&weigh>(1, x) * gradients[0]).sum()});
    return {gradient(id, x)};
  }
};

}  // namespace

TEST_CASE("Hooks and custom functions behave as in local autograd", "[custom_backward]") {
  four_workers();
  const auto forward = [](const Tensor& x, const std::function<Tensor(Tensor)>& call) {
    x.register_hook([](const Tensor& g) { return g + 1; });
    const Tensor sent = Amplify::apply(x);
    sent.register_hook([](const Tensor& g) { return g.square(); });
    const Tensor received = call(sent);
    received.register_hook([](const Tensor& g) { return g.sqrt(); });
    received.retain_grad();
    return std::pair(received, (received * sent + received).sum());
  };
  const Tensor local = leaf({5, 7});
  const auto [local_received, local_loss] =
      forward(local, [](const Tensor& x) { return x * weight().detach(); });
  local_loss.backward();

  const Tensor x = leaf({5, 7});
  const Context context;
  const auto [received, loss] = forward(x, [](const Tensor& y) { return rpc_sync<&weigh>(1, y); });
  context.backward({loss});
  CHECK(same(gradient(context.id(), x), local.grad()));
  CHECK(same(received.grad(), local_received.grad()));
}

TEST_CASE("A gradient that wraps somebody's memory is not added to in place", "[custom_backward]") {
  std::array<float, 2> memory{1, 2};
  const Tensor total =
      detail::add_gradients(torch::from_blob(memory.data(), {2}), torch::ones({2}));
  CHECK(total.equal(torch::tensor({2.F, 3.F})));
  CHECK(memory == std::array<float, 2>{1, 2});
}

TEST_CASE("A callback that a hook queues runs before the pass returns", "[custom_backward]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  Tensor seen;
  x.register_hook([&](const Tensor&) {
    torch::autograd::Engine::get_default_engine().queue_callback(
        [&] { seen = gradient(context.id(), x); });
  });
  context.backward({rpc_sync<&weigh>(1, x).sum()});
  CHECK(same(seen, values({2, 3})));
}

TEST_CASE("A pass that a hook starts under torch::autograd::grad computes all its gradients",
          "[custom_backward]") {
  LocalCluster workers(2, serve_autograd);
  const Tensor x = leaf({5, 7});
  const Context context(workers[0]);
  const Tensor loss = (rpc_sync<&weigh>(1, x) * x).sum();
  const Tensor other = leaf({1});
  const Tensor hooked = other * 2;
  hooked.register_hook([&](const Tensor&) { context.backward({loss}); });
  torch::autograd::grad({hooked.sum()}, {other});
  CHECK(same(gradient(context.id(), x), values({20, 42})));
}

TEST_CASE("A queued callback waits for its worker's last node, across calls too",
          "[custom_backward]") {
  LocalCluster workers(2, [](Setup& worker) {
    serve_autograd(worker);
    // The first worker runs out of nodes while it waits for the second one's gradient.
    worker.wrap = tamper([](int, const Message& message) {
      return message.header.service == ServiceId::Autograd ? Fate{.delay = 20ms} : Fate{};
    });
  });
  const Tensor x = leaf({5, 7});
  const Context context(workers[0]);
  const Tensor y = rpc_sync<&weigh>(1, x);
  Tensor seen;
  y.register_hook([&](const Tensor&) {
    auto& engine = torch::autograd::Engine::get_default_engine();
    engine.queue_callback([&] { seen = gradient(context.id(), x); });
  });
  context.backward({y.sum()});
  CHECK(same(seen, values({2, 3})));
}

TEST_CASE("A custom function can run a pass of its own", "[custom_backward]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  context.backward({(3 * Recompute::apply(x)).sum()});
  CHECK(same(gradient(context.id(), x), values({6, 9})));
  CHECK(same(weight_gradient_on(1, context), values({15, 21})));
}

TEST_CASE("Sparse gradients stay sparse, and add to dense ones", "[custom_backward]") {
  four_workers();
  const Tensor table = torch::ones({4, 2}, torch::kFloat64).requires_grad_();
  const RRef<Tensor> ref = make_rref(table);
  const Tensor rows = torch::tensor({3, 1, 3});
  const Tensor counts = values({0, 1, 0, 2}).unsqueeze(1).expand({4, 2});
  const Context context;
  context.backward(
      {rpc_sync<&look_up>(0, ref, rows).sum(), rpc_sync<&look_up>(1, ref, rows).sum()});
  REQUIRE(gradient(context.id(), table).is_sparse());
  CHECK(same(gradient(context.id(), table).to_dense(), 2 * counts));

  context.backward({rpc_sync<&weigh>(1, table).sum()});
  CHECK(same(gradient(context.id(), table), 2 * counts + weight()));
}

TEST_CASE("A sparse leaf gets its gradient through a call", "[custom_backward]") {
  four_workers();
  const Tensor x = values({0, 4, 0, 5}).to_sparse().requires_grad_();
  const Context context;
  context.backward({rpc_sync<&sparse_sum>(1, x)});
  REQUIRE(gradient(context.id(), x).is_sparse());
  CHECK(same(gradient(context.id(), x).to_dense(), values({0, 3, 0, 3})));
}

TEST_CASE("A CSR leaf gets through a call the gradient that it gets locally",
          "[sparse][custom_backward]") {
  four_workers();
  const Tensor x = values({0, 4, 0, 5}).view({2, 2}).to_sparse_csr().requires_grad_();
  const Context context;
  context.backward({rpc_sync<&double_all>(1, Bundle{x, {}, {}}).plain.to_dense().square().sum()});
  (x * 2).to_dense().square().sum().backward();
  REQUIRE(gradient(context.id(), x).layout() == x.grad().layout());
  CHECK(same(gradient(context.id(), x).to_dense(), values({0, 32, 0, 40}).view({2, 2})));
}

}  // namespace tensorcall::test
