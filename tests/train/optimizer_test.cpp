#include <atomic>
#include <future>
#include <limits>
#include <thread>

#include "train/spread_weights.h"

namespace tensorcall::test {
namespace {

using torch::optim::SGDOptions;

/// A plain aggregate, which travels as any other.
struct ProbeOptions {
  std::string refuses_construction_on;
  std::string refuses_step_on;
  bool waits_for_release = false;
};

Promise<void> probe_release;
std::atomic<bool> probe_waits = false;

void release_probe() {
  probe_release.set_value();
}

bool probe_is_waiting() {
  return probe_waits;
}

/// Subtracts the gradient in a way that loses an update if two steps overlap.
class Probe : public torch::optim::Optimizer {
 public:
  Probe(Tensors weights, ProbeOptions options)
      : Optimizer(std::move(weights), std::make_unique<SGDOptions>(1)),
        options_(std::move(options)) {
    behave(options_.refuses_construction_on);
  }

  at::Tensor step(LossClosure /*closure*/) override {
    behave(options_.refuses_step_on);
    for (at::Tensor& weight : param_groups_.front().params()) {
      const at::Tensor updated = weight - weight.grad();
      std::this_thread::sleep_for(1ms);  // Widens the race, if there is one.
      weight.copy_(updated);
    }
    return {};
  }

 private:
  void behave(const std::string& refuser) const {
    if (get_worker_info().name == refuser) {
      throw std::runtime_error("not today");
    }
    if (options_.waits_for_release && !refuser.empty()) {
      probe_waits = true;
      probe_release.get_future().get();
    }
  }

  ProbeOptions options_;
};

struct UnheardOfOptions {
  double rate;
};

bool has_own_grad(const RRef<at::Tensor>& weight) {
  return weight.local_value().grad().defined();
}

at::Tensor doubled(const RRef<at::Tensor>& weight) {
  return weight.local_value() * 2;
}

RRef<at::Tensor> another_reference(const RRef<at::Tensor>& weight) {
  return make_rref(weight.local_value());
}

at::Tensor first_table() {
  return first_weight(0, 12).detach().view({4, 3}).clone().requires_grad_();
}

at::Tensor sparse_loss(const at::Tensor& table) {
  return torch::embedding(table, torch::tensor({2, 0, 2}), -1, false, /*sparse=*/true)
      .square()
      .sum();
}

at::Tensor sparse_loss_on_owner(const RRef<at::Tensor>& table) {
  return sparse_loss(table.local_value());
}

/// Its backward pass needs the weight itself.
at::Tensor square_on_owner(const RRef<at::Tensor>& weight) {
  return (weight.local_value() * weight.local_value()).sum();
}

void train_shared(const RRef<at::Tensor>& weight, const StepLock& lock, int steps) {
  DistributedOptimizer optimizer({weight}, SGDOptions(0.01));
  for (int step = 0; step < steps; ++step) {
    const autograd::Context context;
    StepLock::Pass pass = lock.begin_pass();
    const at::Tensor loss = rpc_sync<&square_on_owner>(weight.owner(), weight);
    context.backward({loss});
    const at::Tensor again = rpc_sync<&square_on_owner>(weight.owner(), weight);
    if (!again.equal(loss)) {
      throw std::logic_error("the weights changed during a pass");
    }
    pass.step(optimizer, context);
  }
}

void begin_endless_pass(const StepLock& lock) {
  static const auto* const pass = new StepLock::Pass(lock.begin_pass());
  static_cast<void>(pass);
}

void serve_optimizers(Setup& worker) {
  serve_weights(worker);
  worker.registry.add_optimizer<Probe>()
      .add<&release_probe, &probe_is_waiting, &has_own_grad, &doubled, &another_reference,
           &first_table, &sparse_loss_on_owner, &square_on_owner, &train_shared,
           &begin_endless_pass>();
}

void step_down_sum(DistributedOptimizer& optimizer, const TensorRefs& weights) {
  const autograd::Context context;
  context.backward({torch::cat(fetch(weights)).sum()});
  optimizer.step(context);
}

TEST_CASE("Every optimizer gives weights on several owners their local values", "[optimizer]") {
  shared_cluster(3, serve_optimizers);
  for_each_optimizer([]<class O>(std::type_identity<O>, const auto& options) {
    const Tensors expected = local_weights();
    O local(expected, options);
    take_steps(local, expected, 8);

    const TensorRefs weights = weights_on({1, 0, 2});
    DistributedOptimizer optimizer(weights, options);
    take_steps(optimizer, weights, 8);
    CHECK(all_close(values_of(weights), expected));
    CHECK_FALSE(all_close(expected, local_weights()));
    CHECK(optimizer.steps() == 8);
  });
}

TEST_CASE("Adam and AdamW give a large weight, which has a kernel of its own, the same values",
          "[optimizer]") {
  shared_cluster(3, serve_optimizers);
  const auto compare = []<class O>(std::type_identity<O>, const auto& options) {
    const at::Tensor expected = torch::linspace(1, 2, 1 << 18).requires_grad_();
    const RRef<at::Tensor> weight = make_rref(expected.detach().clone().requires_grad_());
    O local({expected}, options);
    DistributedOptimizer optimizer({weight}, options);
    for (int step = 0; step < 4; ++step) {
      local.zero_grad();
      expected.square().sum().backward();
      local.step();
      const autograd::Context context;
      context.backward({weight.local_value().square().sum()});
      optimizer.step(context);
    }
    CHECK(weight.local_value().allclose(expected, 1e-5, 1e-6));
  };
  using namespace torch::optim;
  compare(std::type_identity<Adam>(), AdamOptions(0.1).weight_decay(0.3).betas({0.5, 0.9}));
  compare(std::type_identity<AdamW>(), AdamWOptions(0.1).weight_decay(0.3).eps(0.1));
}

TEST_CASE("A step changes neither a tensor's own grad nor the context's", "[optimizer]") {
  shared_cluster(3, serve_optimizers);
  const TensorRefs weights = weights_on({0, 1, 1});
  const at::Tensor mine = weights[0].local_value();
  mine.mutable_grad() = torch::full_like(mine, 7);
  DistributedOptimizer optimizer(weights, SignOptions(0.1));  // It overwrites its gradients.

  const autograd::Context context;
  context.backward({coupled_loss(fetch(weights))});
  const at::Tensor gradient = autograd::gradient(context.id(), mine).clone();
  optimizer.step(context.id());
  CHECK(autograd::gradient(context.id(), mine).equal(gradient));
  CHECK(mine.grad().equal(torch::full_like(mine, 7)));
  CHECK_FALSE(rpc_sync<&has_own_grad>(1, weights[1]));
}

TEST_CASE("A weight outside the pass stays, and one listed twice steps once", "[optimizer]") {
  shared_cluster(3, serve_optimizers);
  const TensorRefs weights = weights_on({1, 1, 2});
  const RRef<at::Tensor> tied = rpc_sync<&another_reference>(1, weights[0]);
  DistributedOptimizer optimizer({weights[0], weights[1], weights[2], tied},
                                 SGDOptions(0.5).weight_decay(1));
  step_down_sum(optimizer, {weights[0]});

  Tensors expected = local_weights();
  expected[0] = expected[0] / 2 - 0.5;
  CHECK(all_close(values_of(weights), expected));
}

TEST_CASE("Sparse gradients are clipped and applied as their dense equals", "[optimizer]") {
  shared_cluster(3, serve_optimizers);
  const at::Tensor expected = first_table();
  torch::optim::Adagrad local({expected}, 0.1);
  const RRef<at::Tensor> table = remote<&first_table>(1);
  DistributedOptimizer optimizer({table}, torch::optim::AdagradOptions(0.1));
  optimizer.set_max_gradient_norm(0.5);
  for (int step = 0; step < 3; ++step) {
    local.zero_grad();
    sparse_loss(expected).backward();
    expected.mutable_grad() = expected.grad().to_dense();
    const double norm = torch::nn::utils::clip_grad_norm_(expected, 0.5);
    local.step();

    const autograd::Context context;
    context.backward({rpc_sync<&sparse_loss_on_owner>(1, table)});
    CHECK_THAT(optimizer.gradient_norm(context.id()), Catch::Matchers::WithinRel(norm, 1e-9));
    optimizer.step(context);
  }
  CHECK(all_close(values_of({table}), {expected}));
}

TEST_CASE("An owner's error comes once all owners have answered", "[optimizer]") {
  const ProcessCluster cluster(3, serve_optimizers);
  const TensorRefs weights = weights_on({1, 2});
  const bool in_step = GENERATE(false, true);
  const ProbeOptions options{.refuses_construction_on = in_step ? "" : "worker1",
                             .refuses_step_on = in_step ? "worker1" : "",
                             .waits_for_release = true};
  auto outcome = std::async(std::launch::async, [&] {
    DistributedOptimizer optimizer(weights, options);
    step_down_sum(optimizer, weights);
  });
  CHECK(eventually([] { return rpc_sync<&probe_is_waiting>(2); }));
  CHECK(eventually([] { return current_agent().stats().pending_calls == 1; }));
  CHECK(outcome.wait_for(50ms) == std::future_status::timeout);
  rpc_sync<&release_probe>(2);

  const auto error = error_of<RemoteError>([&] { outcome.get(); });
  CHECK(error.worker() == "worker1");
  CHECK(error.message() == "not today");
}

TEST_CASE("An optimizer that cannot be made says why", "[optimizer]") {
  shared_cluster(3, serve_optimizers);
  const TensorRefs weights = weights_on({1});
  CHECK_FAILS(DistributedOptimizer(weights, SGDOptions(-1)), RemoteError, "worker1",
              "Invalid learning rate");
  CHECK_FAILS(DistributedOptimizer(weights, UnheardOfOptions{1}), ProtocolError, "UnheardOfOptions",
              "not registered");
  CHECK_FAILS(DistributedOptimizer({weights[0], remote<&doubled>(1, weights[0])}, SGDOptions(1)),
              RemoteError, "parameter 1", "not a leaf");
  CHECK_FAILS(DistributedOptimizer({make_rref(at::Tensor())}, SGDOptions(1)), RemoteError,
              "undefined");
  CHECK_FAILS(DistributedOptimizer(TensorRefs(), SGDOptions(1)), UsageError, "at least one");
  CHECK_FAILS(DistributedOptimizer(TensorRefs(1), SGDOptions(1)), UsageError, "RRef");
}

TEST_CASE("A step in an unknown or closed context changes no weight", "[optimizer]") {
  shared_cluster(3, serve_optimizers);
  const TensorRefs weights = weights_on({0, 1, 2});
  DistributedOptimizer optimizer(weights, SGDOptions(0.1));
  autograd::ContextId closed = 0;
  {
    const autograd::Context context;
    context.backward({coupled_loss(fetch(weights))});
    closed = context.id();
  }
  CHECK_FAILS(optimizer.step(closed), UsageError, "context");
  CHECK_FAILS(optimizer.step(closed + 1000), UsageError, "context");
  CHECK_FAILS(optimizer.step(0), UsageError, "context");
  CHECK(all_equal(values_of(weights), local_weights()));
  CHECK(optimizer.steps() == 0);
}

TEST_CASE("Concurrent steps are all applied, also by different optimizers", "[optimizer]") {
  shared_cluster(3, serve_optimizers);
  constexpr int kThreads = 4;
  constexpr int kSteps = 10;
  const TensorRefs weights = weights_on({1});
  const bool one_optimizer = GENERATE(true, false);
  DistributedOptimizer common(weights, ProbeOptions());

  in_parallel(kThreads, [&](int /*thread*/) {
    DistributedOptimizer own({rpc_sync<&another_reference>(1, weights[0])}, ProbeOptions());
    for (int step = 0; step < kSteps; ++step) {
      step_down_sum(one_optimizer ? common : own, weights);
    }
  });
  CHECK(all_close(values_of(weights), {first_weight(0, 3) - kThreads * kSteps}));
}

TEST_CASE("A schedule and clipping give the weights of libtorch's own", "[optimizer]") {
  shared_cluster(3, serve_optimizers);
  constexpr double kMaxNorm = 1.5;
  const Tensors expected = local_weights();
  torch::optim::SGD local(expected, 0.1);
  int clipped = 0;
  take_steps(local, expected, 12, [&](int step) {
    local.param_groups()[0].options().set_lr(0.1 / (1 << (step / 4)));
    clipped += torch::nn::utils::clip_grad_norm_(expected, kMaxNorm) > kMaxNorm ? 1 : 0;
  });
  REQUIRE((clipped > 0 && clipped < 12));

  const TensorRefs weights = weights_on({0, 1, 2});
  DistributedOptimizer optimizer(weights, SGDOptions(123));
  optimizer.set_max_gradient_norm(kMaxNorm);
  optimizer.set_schedule(step_decay(0.1, 4, 0.5));
  take_steps(optimizer, weights, 12);
  CHECK(all_close(values_of(weights), expected));

  optimizer.set_learning_rate(0);
  take_steps(optimizer, weights, 1);
  CHECK(all_close(values_of(weights), expected));
}

TEST_CASE("A cosine schedule warms up, falls to zero and stays there", "[optimizer]") {
  using Catch::Matchers::WithinAbs;
  const Schedule rate = cosine_decay(2, 14, 4);
  CHECK(rate(0) == 0.5);
  CHECK(rate(3) == 2);
  CHECK(rate(4) == 2);
  CHECK_THAT(rate(9), WithinAbs(1, 1e-12));
  CHECK_THAT(rate(14), WithinAbs(0, 1e-12));
  CHECK_THAT(rate(20), WithinAbs(0, 1e-12));
  CHECK_FAILS(cosine_decay(1, 4, 4), UsageError, "warm-up");
  CHECK_FAILS(step_decay(1, 0, 0.5), UsageError, "period");
}

TEST_CASE("A rate or a norm that is no number changes no weight", "[optimizer]") {
  shared_cluster(3, serve_optimizers);
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  const TensorRefs weights = weights_on({0, 1, 2});
  DistributedOptimizer optimizer(weights, SGDOptions(0.1));
  CHECK_FAILS(optimizer.set_learning_rate(-1), UsageError, "-1");
  CHECK_FAILS(optimizer.set_max_gradient_norm(kNan), UsageError, "positive");

  optimizer.set_max_gradient_norm(1);
  {
    const autograd::Context context;
    context.backward({weights[0].to_here().sum() + weights[2].to_here().sum() * kNan});
    CHECK_FAILS(optimizer.step(context), Error, "cannot be clipped");
  }
  optimizer.set_schedule([](int64_t) { return kNan; });
  CHECK_FAILS(take_steps(optimizer, weights, 1), UsageError, "learning rate");
  CHECK(all_equal(values_of(weights), local_weights()));
  CHECK(optimizer.steps() == 0);
}

TEST_CASE("Another trainer's step fails a backward pass that needs the old weights",
          "[step_lock]") {
  shared_cluster(3, serve_optimizers);
  const TensorRefs weights = weights_on({1});
  const autograd::Context context;
  const at::Tensor loss = rpc_sync<&square_on_owner>(1, weights[0]);
  std::async(std::launch::async, [&] {
    DistributedOptimizer other(weights, SGDOptions(0.1));
    step_down_sum(other, weights);
  }).get();
  CHECK_FAILS(context.backward({loss}), RemoteError, "worker1", "modified by an inplace operation",
              "race");
}

TEST_CASE("Trainers that share a StepLock never spoil each other's passes", "[step_lock]") {
  shared_cluster(3, serve_optimizers);
  const RRef<at::Tensor> weight = weights_on({1}).front();
  const StepLock lock;
  std::vector<Future<void>> trainers;
  for (const int rank : {0, 1, 2, 2}) {
    trainers.push_back(rpc_async<&train_shared>(rank, weight, lock, 10 + 5 * rank));
  }
  wait_all(trainers);
  // 65 steps of 2% each. A gradient may be a few steps old, which only makes it larger.
  const at::Tensor shrinkage = weight.to_here() / first_weight(0, 3);
  CHECK(shrinkage.max().item<double>() <= std::pow(0.98, 65) + 1e-9);
}

TEST_CASE("Passes overlap, and a step waits for them until their trainer dies", "[step_lock]") {
  ProcessCluster cluster(3, serve_optimizers);
  const TensorRefs weights = weights_on({1});
  DistributedOptimizer optimizer(weights, SGDOptions(1));
  const StepLock lock;
  rpc_sync<&begin_endless_pass>(2, lock);
  static_cast<void>(lock.begin_pass());  // One that never steps holds nobody up.

  const autograd::Context context;
  StepLock::Pass pass = lock.begin_pass();
  context.backward({weights[0].to_here().sum()});
  auto step = std::async(std::launch::async, [&] { pass.step(optimizer, context); });
  CHECK(step.wait_for(100ms) == std::future_status::timeout);
  CHECK(all_equal(values_of(weights), {first_weight(0, 3)}));

  cluster.kill(2);
  step.get();
  CHECK(all_close(values_of(weights), {first_weight(0, 3) - 1}));
  CHECK_FAILS(pass.step(optimizer, context), UsageError, "ended");
}

}  // namespace
}  // namespace tensorcall::test
