#include <future>

#include "autograd/workers.h"

namespace tensorcall::test {

using autograd::gradient;

TEST_CASE("A call in any form gives one process's gradients, in the context alone", "[backward]") {
  four_workers();
  const Form form = ANY_FORM;
  const int worker = GENERATE(0, 1);
  const Tensor x = leaf({5, 7});
  const Context context;
  context.backward({call<&weigh>(form, worker, x.square()).sum()});

  CHECK(same(gradient(context.id(), x), values({20, 42})));
  CHECK(same(weight_gradient_on(worker, context), values({25, 49})));
  CHECK_FALSE(x.grad().defined());
  CHECK_FALSE(rpc_sync<&weight_has_grad_field>(worker));
}

TEST_CASE("Large tensors and their gradients cross, and keep the leaf's layout", "[backward]") {
  four_workers();
  torch::manual_seed(1);
  const Tensor a = torch::randn({300, 200}, torch::kFloat64).t().requires_grad_();
  const Tensor b = torch::randn({300}, torch::kFloat32).requires_grad_();
  const int worker = GENERATE(0, 1);
  const Context context;
  const Tensor y = rpc_sync<&product>(worker, a, b);
  context.backward({(y + rpc_sync<&product>(2, y, a)).sum()});

  const auto expected = torch::autograd::grad({(a * b + a * b * a).sum()}, {a, b});
  CHECK(same(gradient(context.id(), a), expected[0]));
  CHECK(gradient(context.id(), a).strides() == a.strides());
  CHECK(gradient(context.id(), b).allclose(expected[1], 1e-4));
}

TEST_CASE("A context lists its gradients, and no two share memory", "[backward]") {
  four_workers();
  const Tensor a = leaf({1, 2});
  const Tensor b = leaf({3, 4});
  a.mutable_grad() = values({-1, -1});
  const Context context;
  context.backward({rpc_sync<&weigh>(1, (a.view({1, 2}) + b.view({1, 2}))).sum()});

  const auto all = autograd::gradients(context.id());
  REQUIRE(all.size() == 2);
  CHECK(all[0].leaf.is_same(all[1].leaf.is_same(a) ? b : a));
  all[0].gradient.zero_();
  CHECK(same(all[1].gradient, values({2, 3})));
  CHECK(same(a.grad(), values({-1, -1})));
  CHECK_FALSE(gradient(context.id(), leaf({1})).defined());
}

TEST_CASE("The context follows nested calls to any depth", "[contexts][backward]") {
  four_workers();
  const Tensor x = leaf({1, 1});
  const Context context;
  context.backward({rpc_sync<&relay>(1, x, std::vector{2, 3, 0, 1, 1, 3}).sum()});

  CHECK(same(gradient(context.id(), x), weight().pow(7)));
  const std::vector visits{1, 3, 1, 2};
  for (int worker = 0; worker < 4; ++worker) {
    CHECK(same(weight_gradient_on(worker, context), visits[worker] * weight().pow(6)));
  }
}

TEST_CASE("The context follows continuations and coroutines", "[contexts]") {
  four_workers();
  const bool coroutine = GENERATE(false, true);
  const Form form = GENERATE(Form::Sync, Form::Remote);
  const Tensor x = leaf({1, 1});
  const Context context;
  context.backward({(coroutine ? call<&relay_by_coroutine>(form, 1, x, 2)
                               : call<&relay_by_continuation>(form, 1, x, 2))
                        .sum()});

  CHECK(same(gradient(context.id(), x), values({8, 27})));
  CHECK(same(weight_gradient_on(1, context), values({4, 9})));
  CHECK(same(weight_gradient_on(2, context), values({8, 18})));
}

TEST_CASE("A handler can start a pass in its caller's context", "[contexts]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  rpc_sync<&backward_here>(2, rpc_sync<&weigh>(1, x));
  CHECK(same(gradient(context.id(), x), values({2, 3})));
  CHECK(same(weight_gradient_on(1, context), x));
}

TEST_CASE("Each tensor keeps its own requires-grad flag", "[backward]") {
  four_workers();
  const Tensor x = leaf({1, 2});
  const Tensor fixed = values({5, 7});
  const Context context;
  CHECK(rpc_sync<&observe>(1, x).requires_grad);
  CHECK_FALSE(rpc_sync<&observe>(1, fixed).requires_grad);
  const Bundle doubled = rpc_sync<&double_all>(1, Bundle{fixed, {x, fixed}, {}});
  CHECK_FALSE(doubled.plain.requires_grad());
  CHECK(doubled.list[0].requires_grad());
  CHECK_FALSE(doubled.list[1].requires_grad());

  context.backward({(doubled.plain * doubled.list[0]).sum()});
  CHECK(same(gradient(context.id(), x), values({20, 28})));
  CHECK_FALSE(gradient(context.id(), fixed).defined());
  CHECK(rpc_sync<&count_gradients>(1, context.id()) == 0);
}

TEST_CASE("A callee's leaf gets a gradient when only the result needs one", "[backward]") {
  four_workers();
  const Form form = ANY_FORM;
  const Context context;
  context.backward({call<&weight_squared>(form, 1).sum()});
  CHECK(same(weight_gradient_on(1, context), values({4, 6})));
  CHECK(autograd::gradients(context.id()).empty());
}

TEST_CASE("A referenced tensor's gradient lands on its owner", "[backward]") {
  four_workers();
  const int owner = GENERATE(0, 1);
  const RRef<Tensor> x = rpc_sync<&make_leaf>(owner, std::vector{5.0, 7.0});
  const Context context;
  Tensor y;
  SECTION("fetched") {
    y = weigh(x.to_here());
  }
  SECTION("fetched without waiting") {
    y = weigh(x.to_here_async().get());
  }
  SECTION("used on its owner") {
    y = rpc_sync<&weigh_referenced>(owner, x);
  }
  SECTION("fetched by a third worker") {
    y = rpc_sync<&weigh_referenced>(2, x);
  }
  context.backward({y.sum()});
  CHECK(same(rpc_sync<&referenced_gradient>(owner, context.id(), x), values({2, 3})));
}

TEST_CASE("Several roots add up, with calls or without", "[backward]") {
  four_workers();
  const bool with_calls = GENERATE(false, true);
  const Tensor x = leaf({5, 7});
  const Context context;
  const Tensor y = with_calls ? rpc_sync<&product>(1, x, x) : x * x;
  const Tensor first = y.sum();
  context.backward({first, (3 * y)[0].view({1, 1}), first, first * 2});
  CHECK(same(gradient(context.id(), x), values({70, 56})));
}

TEST_CASE("Passes over a retained graph add up", "[backward]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  const Tensor loss = rpc_sync<&weigh>(1, x).sum();
  context.backward({loss}, true);
  const Tensor after_one = gradient(context.id(), x);
  autograd::backward(context.id(), {loss}, true);
  context.backward({loss});

  CHECK(same(after_one, values({2, 3})));
  CHECK(same(gradient(context.id(), x), values({6, 9})));
  CHECK(same(weight_gradient_on(1, context), values({15, 21})));
  CHECK_FAILS(context.backward({loss}), RemoteError, "worker1", "a second time");
}

TEST_CASE("Contexts that run at once over shared leaves keep their gradients apart", "[contexts]") {
  four_workers();
  const Tensor shared = leaf({1, 1});
  const auto train = [&](int scale) {
    int right = 0;
    for (int round = 0; round < 25; ++round) {
      const Context context;
      context.backward({rpc_sync<&relay>(1, shared * scale, std::vector{2, 1}).sum()});
      right += static_cast<int>(same(gradient(context.id(), shared), scale * values({8, 27})) &&
                                same(weight_gradient_on(1, context), scale * values({8, 18})));
    }
    return right;
  };
  std::vector<std::future<int>> trainers;
  for (int scale = 1; scale <= 8; ++scale) {
    trainers.push_back(std::async(std::launch::async, train, scale));
  }
  for (auto& trainer : trainers) {
    CHECK(trainer.get() == 25);
  }
}

TEST_CASE("Passes that run at once in one context add up", "[backward][contexts]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  const Tensor trunk = rpc_sync<&weigh>(1, x);
  const auto run = [&](int /*thread*/) {
    const autograd::Scope joined(context.id());
    for (int round = 0; round < 10; ++round) {
      context.backward({rpc_sync<&weigh>(2, trunk).sum()}, true);
    }
  };
  in_parallel(4, run);
  CHECK(same(gradient(context.id(), x), 40 * values({4, 9})));
  CHECK(same(weight_gradient_on(1, context), 40 * values({10, 21})));
}

TEST_CASE("Backward runs from a reference to a scalar", "[backward]") {
  four_workers();
  const int owner = GENERATE(0, 1);
  const Tensor a = leaf({5});
  const Context context;
  const RRef<Tensor> loss = remote<&product>(owner, a, a);
  context.backward(loss, true);
  CHECK(same(gradient(context.id(), a), values({10})));
  {
    const torch::NoGradGuard no_grad;
    autograd::backward(context.id(), loss);
  }
  CHECK(same(gradient(context.id(), a), values({20})));
  CHECK_FAILS(context.backward(remote<&weigh>(owner, a)), UsageError, "scalar");
  CHECK_FAILS(context.backward(remote<&product>(owner, values({1}), values({1}))), UsageError,
              "no graph");
}

TEST_CASE("Backward from a reference with no context is local to its owner", "[backward]") {
  four_workers();
  const Tensor a = leaf({5});
  const RRef<Tensor> loss = make_rref(a * a);
  autograd::backward(loss, true);
  autograd::backward(loss);
  CHECK(same(a.grad(), values({20})));
  CHECK_FAILS(autograd::backward(remote<&product>(1, a, a)), UsageError, "worker1", "context");
  CHECK_FAILS(autograd::backward(make_rref(weigh(a))), UsageError, "scalar");
}

TEST_CASE("Results that never feed the loss hold nothing up", "[backward]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  const Tensor y = x * x;
  rpc_sync<&booby_trap>(1, y);
  rpc_async<&relay>(2, y, std::vector{3});
  const RRef<Tensor> never_fetched = remote<&weigh>(3, y);
  const Bundle halves = rpc_sync<&double_all>(1, Bundle{y, {x.exp()}, {}});
  context.backward({halves.plain.sum()});

  CHECK(same(gradient(context.id(), x), values({20, 28})));
  CHECK_FALSE(weight_gradient_on(3, context).defined());

  // The first pass did not free the part of the call that it never used.
  context.backward({halves.list[0].sum()});
  CHECK(same(gradient(context.id(), x), values({20, 28}) + 2 * x.exp()));
}

TEST_CASE("In a residual chain each hook runs once, on its full gradient", "[backward]") {
  four_workers();
  constexpr int kBlocks = 100;
  const int remote_runs_before = rpc_sync<&hook_runs>(1);
  const Tensor x = leaf({0.3, 0.7});
  const auto chain = [&](const std::function<Tensor(Tensor)>& block, std::vector<Tensor>& seen) {
    Tensor y = x;
    for (int i = 0; i < kBlocks; ++i) {
      y = y + 0.05 * block(y);
      y.register_hook([&](const Tensor& g) { seen.push_back(g.clone()); });
    }
    return y.sum();
  };
  std::vector<Tensor> expected;
  chain([](const Tensor& y) { return y.sin(); }, expected).backward();

  std::vector<Tensor> seen;
  const Context context;
  context.backward({chain([](const Tensor& y) { return rpc_sync<&counted_sine>(1, y); }, seen)});
  CHECK(same(torch::stack(seen), torch::stack(expected)));
  CHECK(same(gradient(context.id(), x), x.grad()));
  CHECK(rpc_sync<&hook_runs>(1) - remote_runs_before == kBlocks);
}

TEST_CASE("Tensors inside structs and containers get their gradients once", "[backward]") {
  four_workers();
  const Tensor a = leaf({1});
  const Tensor b = leaf({1});
  const Tensor shared = a * 1;
  std::vector<double> seen;
  shared.register_hook([&](const Tensor& g) { seen.push_back(g.item<double>()); });
  const Context context;
  const Bundle out = rpc_sync<&double_all>(1, Bundle{shared, {b, shared}, {{"last", shared}}});
  context.backward(
      {out.plain + 10 * out.list[0] + 100 * out.list[1] + 1000 * *out.named.at("last")});
  CHECK(seen == std::vector{2202.0});
  CHECK(same(gradient(context.id(), b), values({20})));
}

TEST_CASE("A call made with gradients off records nothing on either side", "[backward]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  const Tensor sent = x * x;
  const auto holders = sent.grad_fn().use_count();
  Tensor result;
  {
    const torch::NoGradGuard no_grad;
    const Seen seen = rpc_sync<&observe>(1, sent);
    CHECK(seen.context == context.id());
    CHECK_FALSE(seen.grad_enabled);
    CHECK_FALSE(seen.has_graph);
    result = rpc_sync<&relay>(1, sent, std::vector{2});
  }
  CHECK_FALSE(result.requires_grad());
  CHECK(sent.grad_fn().use_count() == holders);
  context.backward({(result * x).sum()});
  CHECK(same(gradient(context.id(), x), result));
  CHECK(rpc_sync<&count_gradients>(1, context.id()) == 0);
}

TEST_CASE("What is recorded depends on the call, not on the thread that reads the reply",
          "[backward]") {
  four_workers();
  const Tensor x = leaf({5, 7});
  const Context context;
  const Future<Tensor> reply = rpc_async<&weigh>(1, x);
  const bool inference = GENERATE(false, true);
  std::async(std::launch::async, [&] {
    const c10::InferenceMode mode(inference);
    const torch::NoGradGuard no_grad;
    reply.get();
  }).get();
  context.backward({reply.get().square().sum()});
  CHECK(same(gradient(context.id(), x), values({40, 126})));
}

}  // namespace tensorcall::test
