#include <torch/nn/modules/linear.h>

#include "api/user.h"

namespace user {
namespace {

namespace autograd = rpc::autograd;
using torch::nn::Linear;

struct ResetOptions {
  double value;
};

/// Sets each weight to one value.
class Reset : public torch::optim::Optimizer {
 public:
  Reset(std::vector<at::Tensor> weights, ResetOptions options)
      : Optimizer(std::move(weights), std::make_unique<torch::optim::SGDOptions>(1)),
        options_(options) {}

  at::Tensor step(LossClosure /*closure*/) override {
    for (const at::Tensor& weight : param_groups().front().params()) {
      weight.detach().fill_(options_.value);
    }
    return {};
  }

 private:
  ResetOptions options_;
};

at::Tensor leaf() {
  return at::ones({}).requires_grad_();
}

TEST_CASE("API: autograd", "[api]") {
  const Solo solo(rpc::Registry().add<&scale>());
  const at::Tensor x = leaf();
  {
    const autograd::Context context;
    const autograd::ContextId id = context.id();
    const autograd::Scope joined(id);
    const autograd::Scope joined_there(solo.agent, id);
    REQUIRE(autograd::current_context() == id);
    const rpc::RRef<at::Tensor> root = rpc::remote<&scale>(0, x, 2);
    context.backward({root.to_here()}, true, 1min);
    context.backward(root, true, 1min);
    autograd::backward(id, {root.to_here()}, true, 1min);
    autograd::backward(id, root);
    REQUIRE(autograd::gradient(id, x).item<int>() == 8);
    const std::vector<autograd::LeafGradient> all = autograd::gradients(id);
    REQUIRE((all.at(0).leaf.is_same(x) && all.at(0).gradient.item<int>() == 8));
  }
  REQUIRE(autograd::Context(solo.agent).id() != 0);
  autograd::backward(rpc::make_rref(3 * x), false);
  REQUIRE(x.grad().item<int>() == 3);
}

TEST_CASE("API: remote modules and pipelines", "[api]") {
  const Solo solo(rpc::Registry().add_module<Linear, int64_t, int64_t>());
  for (const rpc::Placement& place :
       {rpc::Placement("solo/cpu"), rpc::Placement(0), rpc::Placement(rpc::get_worker_info()),
        rpc::Placement(0, "cpu"), rpc::Placement("solo", torch::kCPU)}) {
    REQUIRE((rpc::get_worker_info(place.worker).rank == 0 && place.device.is_cpu()));
  }

  using Remote = rpc::RemoteModule<Linear>;
  const Remote line("solo", 2, 2);
  const rpc::RRef<Remote::Module>& same = line.rref();
  const at::Tensor x = at::ones({4, 2});
  const Remote::Output y = line.forward(x);
  REQUIRE((y.equal(Remote(same)(x)) && y.equal(line.forward_async(x).get())));
  REQUIRE(line.owner().name == "solo");
  const rpc::NamedTensorRefs named = line.named_parameters(false);
  REQUIRE((named.at(1).first == "bias" && line.parameters(false).size() == 2));
  REQUIRE((line.buffers(true).empty() && line.named_buffers(true).empty()));
  line.eval();
  REQUIRE_FALSE(line.is_training());
  line.train(true);

  const rpc::Pipeline pipeline({rpc::Pipeline::Stage(line), line}, 2);
  REQUIRE((pipeline.forward(x).allclose(line(y)) && pipeline(x).allclose(line(y))));
  REQUIRE((pipeline.parameters().size() == 4 && pipeline.buffers().empty()));
  pipeline.eval();
  pipeline.train(true);
  REQUIRE(line.is_training());
  STATIC_REQUIRE((rpc::Sendable<Remote> && rpc::Sendable<rpc::StepLock>));
}

at::Tensor scaled_sum(const at::Tensor& output, const at::Tensor& factors) {
  return (output * factors).sum();
}

Linear make_line() {
  return Linear(2, 2);
}

TEST_CASE("API: training a pipeline, and other kinds of module", "[api]") {
  using Script = rpc::ScriptModule<at::Tensor(at::Tensor)>;
  const Solo solo(rpc::Registry()
                      .add_module<Linear, torch::nn::LinearOptions>()
                      .add<&scaled_sum, &make_line>());
  const rpc::RemoteModule<Linear> first("solo", torch::nn::LinearOptions(2, 2));
  const rpc::RemoteModule<Linear> second(rpc::remote<&make_line>("solo"), torch::kCPU);
  rpc::PipelineOptions options;
  REQUIRE(options.loss_reduction == rpc::LossReduction::Mean);
  options.loss_reduction = rpc::LossReduction::Sum;
  options.recompute = true;
  options.tied = {{"0.bias", "1.bias"}};
  const rpc::Pipeline pipeline({first, rpc::Pipeline::Stage(second, {})}, 2, options);
  REQUIRE(pipeline.named_parameters().size() == 3);

  const at::Tensor x = at::ones({4, 2});
  const at::Tensor factors = at::zeros({2});
  const autograd::Context context;
  REQUIRE(pipeline.loss<&scaled_sum>(x, rpc::whole(factors)).item<double>() == 0);
  REQUIRE(pipeline.forward_backward<&scaled_sum>(x, rpc::whole(factors)) == 0);
  REQUIRE_THROWS_AS(Script(solo.folder.path / "missing").forward(x), rpc::Error);
}

TEST_CASE("API: the optimizer", "[api]") {
  const Solo solo(rpc::Registry().add_optimizer<Reset>());
  const at::Tensor weight = leaf();
  const std::vector weights{rpc::make_rref(weight)};
  const autograd::Context context;
  context.backward({2 * weight});

  rpc::DistributedOptimizer optimizer(weights, torch::optim::SGDOptions(1));
  REQUIRE(optimizer.gradient_norm(context.id()) == 2);
  optimizer.save(solo.folder.path / "checkpoint");
  optimizer.set_max_gradient_norm(10);
  optimizer.set_learning_rate(2);
  optimizer.step(context);
  const rpc::Schedule schedule = rpc::step_decay(2, 1, 0.5);
  optimizer.set_schedule(schedule);
  optimizer.step(context.id());
  REQUIRE((weight.item<int>() == -5 && optimizer.steps() == 2));
  optimizer.load(solo.folder.path / "checkpoint");
  REQUIRE(weight.item<int>() == 1);
  REQUIRE(rpc::cosine_decay(2, 10, 2)(0) == 1);

  rpc::DistributedOptimizer other(weights, ResetOptions{9});
  optimizer = rpc::DistributedOptimizer(std::move(other));
  const rpc::StepLock lock;
  rpc::StepLock::Pass pass = lock.begin_pass();
  rpc::StepLock::Pass(std::move(pass)).step(optimizer, context);
  lock.begin_pass().step(optimizer, context.id());
  REQUIRE((weight.item<int>() == 9 && optimizer.steps() == 2));
}

TEST_CASE("API: files of one's own", "[api]") {
  const Folder folder;
  rpc::check_writable(folder.path / "policy");
  rpc::write_atomically(folder.path / "policy", "weights");
  REQUIRE(std::filesystem::file_size(folder.path / "policy") == 7);
}

TEST_CASE("API: data parallelism", "[api]") {
  const rpc::DataParallelOptions options;
  REQUIRE(options.bucket_bytes == 25 << 20);
  REQUIRE((options.broadcast_buffers && !options.average_over_training_ranks));

  const Folder folder;
  const auto group = rpc::init_process_group(folder.options(), 1min);
  using Replica = rpc::DistributedDataParallel<Linear>;
  const rpc::DistributedDataParallel ddp(Linear(1, 1), group, options);
  {
    const rpc::NoSyncGuard accumulate = ddp.no_sync();
    ddp.forward(at::ones({1})).sum().backward();
  }
  ddp(at::ones({1})).sum().backward();
  const Replica::Module& module = ddp.module();
  REQUIRE((module.bias.grad().item<int>() == 2 && ddp.parameters().at(1).is_same(ddp->bias)));
  ddp.join([] { FAIL("no other rank is training"); });

  const rpc::DistributedDataParallel by_pointer(Linear(1, 1).ptr(), group);
  by_pointer.join();
}

}  // namespace
}  // namespace user
