// When a step may run, and what it shares with other steps and with readers.

#include <atomic>
#include <future>
#include <thread>

#include <c10/util/ScopeExit.h>

#include "support/files.h"
#include "train/layers.h"

namespace tensorcall::test {
namespace {

using torch::optim::AdamWOptions;
using torch::optim::SGDOptions;

struct CountOptions {};

/// Adds 1 to one element after the other, so that a reader who got in would see them differ.
struct Count : torch::optim::Optimizer {
  Count(Tensors weights, CountOptions /*options*/)
      : Optimizer(std::move(weights), std::make_unique<SGDOptions>(1)) {}

  at::Tensor step(LossClosure /*closure*/) override {
    for (const at::Tensor& weight : param_groups_.front().params()) {
      for (const at::Tensor& element : weight.detach().unbind()) {
        element.add_(1);
        std::this_thread::sleep_for(200us);
      }
    }
    return {};
  }
};

struct Pair : torch::nn::Module {
  at::Tensor forward() const { return torch::cat({first, second}); }
  TensorRefs references() const { return {make_rref(first), make_rref(second)}; }
  /// Keeps its own turn while it calls the other.
  at::Tensor both(const RemoteModule<Pair>& other) const {
    return torch::cat({forward(), other()});
  }

  at::Tensor first = register_parameter("first", torch::zeros({2}));
  at::Tensor second = register_parameter("second", torch::zeros({2}));
};

at::Tensor zero_weight() {
  return torch::zeros({4}).requires_grad_();
}

void backward_on_caller(const RRef<at::Tensor>& weight) {
  autograd::backward(*autograd::current_context(), {weight.to_here().sum()});
}

void serve_steps(Setup& worker) {
  serve_layers(worker);
  worker.registry.add_optimizer<Count>()
      .add_module<Pair>()
      .add<&Pair::references, &Pair::both, &zero_weight, &backward_on_caller>();
}

/// Reads all the while that another thread steps, and checks that no read has unequal elements.
void check_reads_are_whole(const TensorRefs& weights,
                           const std::function<at::Tensor(DistributedOptimizer&)>& read) {
  DistributedOptimizer optimizer(weights, CountOptions());
  std::atomic<bool> has_read_enough = false;
  auto steps = std::async(std::launch::async, [&] {
    while (!has_read_enough) {
      const autograd::Context context;
      context.backward({torch::cat(fetch(weights)).sum()});
      optimizer.step(context);
    }
  });
  int torn = 0;
  {
    const auto stop = c10::make_scope_exit([&] { has_read_enough = true; });
    for (int reads = 0;
         (reads < 20 || optimizer.steps() < 20) && steps.wait_for(0s) != std::future_status::ready;
         ++reads) {
      const at::Tensor values = read(optimizer);
      torn += values.min().equal(values.max()) ? 0 : 1;
    }
  }
  steps.get();
  CHECK(torn == 0);
}

TEST_CASE("No reader sees weights in the middle of a step", "[optimizer][turns]") {
  shared_cluster(3, serve_steps);
  const RemoteModule<Pair> pair(1);
  SECTION("a module's method") {
    check_reads_are_whole(pair.parameters(), [&](auto&) { return pair(); });
  }
  SECTION("another reference to a module's parameter") {
    const RRef<at::Tensor> other = pair.parameters().at(0);
    check_reads_are_whole(pair.parameters(), [&](auto&) { return other.to_here(); });
  }
  SECTION("a method of the object that made the references") {
    check_reads_are_whole(pair.rref().rpc_sync<&Pair::references>(), [&](auto&) { return pair(); });
  }
  SECTION("a plain reference") {
    const RRef<at::Tensor> weight = remote<&zero_weight>(1);
    check_reads_are_whole({weight}, [&](auto&) { return weight.to_here(); });
  }
  SECTION("a method that calls a second module of the same step") {
    const RemoteModule<Pair> inner(1);
    TensorRefs weights = pair.parameters();
    std::ranges::copy(inner.parameters(), std::back_inserter(weights));
    bool flip = false;
    check_reads_are_whole(weights, [&](auto&) {
      flip = !flip;
      return (flip ? pair : inner).rref().rpc_sync<&Pair::both>(flip ? inner : pair);
    });
  }
  SECTION("a save, over all owners") {
    const ScratchFile file;
    const TensorRefs weights{remote<&zero_weight>(0), remote<&zero_weight>(1),
                             remote<&zero_weight>(2)};
    check_reads_are_whole(weights, [&](DistributedOptimizer& optimizer) {
      optimizer.save(file.path());
      const StateDict saved = read_safetensors(file.path());
      return torch::cat({saved["parameter.0"], saved["parameter.1"], saved["parameter.2"]});
    });
  }
}

TEST_CASE("A step with no backward pass, or after a forward pass outside the context, says which",
          "[optimizer]") {
  shared_cluster(3, serve_steps);
  const auto net = blocks(1, 0, 1);
  const at::Tensor head = torch::ones({4}).requires_grad_();
  TensorRefs weights = net.parameters();
  if (GENERATE(false, true)) {
    weights.push_back(make_rref(head));
  }
  DistributedOptimizer optimizer(weights, SGDOptions(0.1));
  const Tensors before = values_of(weights);
  const at::Tensor x = torch::randn({8, 4});
  {
    const autograd::Context context;
    net(x);
    CHECK_FAILS(optimizer.step(context), UsageError, "no backward pass has run");
  }
  for (const at::Tensor& early : {net(x) * head, weights[0].to_here()}) {
    const autograd::Context context;
    context.backward({early.square().sum()});
    CHECK_FAILS(optimizer.step(context), UsageError, "the forward pass ran before");
  }
  CHECK(all_equal(values_of(weights), before));
  CHECK(optimizer.steps() == 0);
}

TEST_CASE("Frozen and unused parameters, and another worker's backward pass, are no error",
          "[optimizer]") {
  shared_cluster(3, serve_steps);
  const RRef<at::Tensor> used = remote<&zero_weight>(1);
  DistributedOptimizer optimizer({used, remote<&zeros>(1, 4), remote<&zero_weight>(2)},
                                 SGDOptions(1));
  DistributedOptimizer unused({remote<&zero_weight>(2)}, SGDOptions(1));
  {
    const autograd::Context context;
    context.backward({used.to_here().sum()});
    optimizer.step(context);
    unused.step(context);
  }
  const autograd::Context context;
  rpc_sync<&backward_on_caller>(2, used);
  optimizer.step(context);
  CHECK(used.to_here().equal(torch::full({4}, -2.0)));
}

TEST_CASE("Parameter groups share one norm, one schedule and one checkpoint", "[optimizer]") {
  shared_cluster(3, serve_steps);
  const AdamWOptions decayed = AdamWOptions(0.1).weight_decay(0.2).eps(0.1);
  const AdamWOptions slow = AdamWOptions(0.025).weight_decay(0).eps(0.1);
  const Schedule schedule = cosine_decay(0.08, 10, 2);

  const Tensors expected = local_weights();
  torch::optim::AdamW local(
      {torch::optim::OptimizerParamGroup({expected[0], expected[1]},
                                         std::make_unique<AdamWOptions>(decayed)),
       torch::optim::OptimizerParamGroup({expected[2]}, std::make_unique<AdamWOptions>(slow))});
  take_steps(local, expected, 8, [&](int step) {
    local.param_groups()[0].options().set_lr(schedule(step));
    local.param_groups()[1].options().set_lr(schedule(step) / 4);
    torch::nn::utils::clip_grad_norm_(expected, 0.5);
  });

  const ScratchFile file;
  const auto run = [&](const std::vector<int>& owners, bool resumes) {
    const TensorRefs weights = weights_on(owners);
    DistributedOptimizer optimizer(
        {{{weights[0], weights[1]}, decayed}, {{}, slow}, {{weights[2]}, slow}});
    optimizer.set_max_gradient_norm(0.5);
    optimizer.set_schedule(schedule);
    if (resumes) {
      optimizer.load(file.path());
    }
    take_steps(optimizer, weights, 4);
    optimizer.save(file.path());
    return values_of(weights);
  };
  run({1, 2, 1}, false);
  CHECK(all_close(run({0, 0, 2}, true), expected));
}

TEST_CASE("Parameter groups that make no sense are refused", "[optimizer]") {
  shared_cluster(3, serve_steps);
  const TensorRefs one = weights_on({1});
  const TensorRefs other = weights_on({1});
  CHECK_FAILS(DistributedOptimizer({{one, SGDOptions(1)}, {other, AdamWOptions()}}), UsageError,
              "options of one type");
  CHECK_FAILS(DistributedOptimizer({{one, SGDOptions(1)}, {one, SGDOptions(2)}}), RemoteError,
              "parameter 1 is also in an earlier group");
  DistributedOptimizer optimizer({{one, SGDOptions(0)}, {other, SGDOptions(1)}});
  CHECK_FAILS(optimizer.set_learning_rate(1), UsageError, "follow the first's");
}

}  // namespace
}  // namespace tensorcall::test
