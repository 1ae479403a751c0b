#include <tensorcall/tensorcall.h>

#include "device/devices.h"
#include "support/files.h"

namespace training {
namespace {

using namespace tensorcall::test;
using Weight = rpc::RRef<at::Tensor>;

at::Tensor make_leaf(const at::Tensor& values, c10::Device on) {
  return values.detach().to(on).clone().requires_grad_();
}

at::Tensor layer(const at::Tensor& x, const at::Tensor& weight) {
  return torch::tanh(x.mm(weight));
}

/// Computes on another stream of the input's device, which joins the current one at both ends.
at::Tensor on_other_stream(const at::Tensor& input, const std::function<at::Tensor()>& compute) {
  const auto before = rpc::detail::Fence::after(input);
  std::optional<OtherStream> other(input.device());
  before.wait();
  pending(0, 1, input.device());
  at::Tensor result = compute();
  const auto after = rpc::detail::Fence::after(result);
  other.reset();
  after.wait();
  return result;
}

at::Tensor remote_layer(const at::Tensor& x, const Weight& reference) {
  const at::Tensor& weight = reference.local_value();
  const at::Tensor input = x.to(weight.device());
  const auto compute = [&] { return layer(input, weight); };
  return weight.is_cpu() ? compute() : on_other_stream(input, compute);
}

/// Its device, and its values.
std::pair<c10::Device, std::vector<float>> describe(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.detach().cpu().contiguous();
  return {tensor.device(), {flat.data_ptr<float>(), flat.data_ptr<float>() + flat.numel()}};
}

std::pair<c10::Device, std::vector<float>> gradient_of(const Weight& weight) {
  const OtherStream first(device(0));
  const OtherStream second(device(1));
  return describe(rpc::autograd::gradient(*rpc::autograd::current_context(), weight.local_value()));
}

bool is_near(const std::vector<float>& values, const at::Tensor& expected) {
  return torch::tensor(values).allclose(expected.detach().flatten(), 1e-3, 1e-5);
}

struct Where : torch::nn::Module {
  std::pair<at::Tensor, std::vector<c10::Device>> forward(const std::vector<at::Tensor>& inputs) {
    std::vector<c10::Device> devices;
    std::ranges::transform(inputs, std::back_inserter(devices), &where);
    return {inputs.at(0) * inputs.at(1), devices};
  }
};

struct Dense : torch::nn::Module {
  explicit Dense(const std::vector<float>& values)
      : weight(register_parameter("weight", torch::tensor(values).view({4, 4}).clone())) {}
  at::Tensor forward(const at::Tensor& x) const { return torch::tanh(x.mm(weight)); }

  at::Tensor weight;
};

void serve(Setup& worker) {
  add_device_handlers(worker);
  set_device_maps(worker);
  worker.registry.add<&make_leaf, &remote_layer, &gradient_of>()
      .add_module<Where>()
      .add_module<Dense, std::vector<float>>();
}

/// One layer on each of several workers and devices, and its twin in one process on the CPU.
struct Chain {
  Chain() {
    for (const auto& [rank, on] : places) {
      const at::Tensor values = torch::randn({4, 4});
      twins.push_back(make_leaf(values, at::kCPU));
      weights.push_back(rpc::remote<&make_leaf>(rank, values, on));
    }
  }

  at::Tensor forward(at::Tensor x) const {
    for (const Weight& weight : weights) {
      // worker0 has no map for one of them, so what goes there leaves from the CPU.
      const at::Tensor sent = weight.owner().rank == kUnmapped ? x.cpu() : x.to(device(0));
      x = x + rpc::rpc_sync<&remote_layer>(weight.owner(), sent, weight).to(x.device());
    }
    return x;
  }

  at::Tensor forward_twin(at::Tensor x) const {
    for (const at::Tensor& weight : twins) {
      x = x + layer(x, weight);
    }
    return x;
  }

  std::vector<std::pair<int, c10::Device>> places{{kSwapped, device(1)}, {kCrossed, at::kCPU},
                                                  {kCrossed, device(0)}, {kUnmapped, at::kCPU},
                                                  {0, device(1)},        {kSwapped, device(0)}};
  std::vector<Weight> weights;
  std::vector<at::Tensor> twins;
};

TEST_CASE("Backward across CPUs, devices and workers puts each gradient with its leaf",
          "[device_training]") {
  device_group(serve);
  const Chain chain;
  const at::Tensor values = torch::randn({GENERATE(int64_t{3}, int64_t{5000}), 4});
  const at::Tensor twin = make_leaf(values, at::kCPU);
  chain.forward_twin(twin).mean().backward();

  std::optional<OtherStream> other;
  if (GENERATE(false, true)) {
    other.emplace(device(0));
  }
  const at::Tensor x = make_leaf(values, GENERATE(false, true) ? device(0) : at::kCPU);
  const rpc::autograd::Context context;
  const at::Tensor loss = chain.forward(x).mean();
  context.backward({loss}, /*retain_graph=*/true);
  other.emplace(device(0));
  loss.cpu();
  context.backward({loss});

  const auto [on, gradient] = describe(rpc::autograd::gradient(context.id(), x));
  CHECK(on == x.device());
  CHECK(is_near(gradient, 2 * twin.grad()));
  for (size_t i = 0; i < chain.weights.size(); ++i) {
    const Weight& weight = chain.weights[i];
    const auto [there, found] = rpc::rpc_sync<&gradient_of>(weight.owner(), weight);
    CHECK(there == chain.places[i].second);
    CHECK(is_near(found, 2 * chain.twins[i].grad()));
  }
}

TEST_CASE("A node of backward runs on the stream of its forward operation", "[device_training]") {
  device_group(serve);
  const at::Tensor x = make_leaf(torch::ones({3}), device(0));
  const rpc::autograd::Context context;
  std::vector<c10::Stream> forward;
  std::vector<c10::Stream> backward;
  at::Tensor y = x;
  for (int i = 0; i < 3; ++i) {
    const auto sent = rpc::rpc_async<&identity>(kSwapped, y);
    std::optional<OtherStream> other(device(0));
    y = sent.get() * 2;
    forward.insert(forward.begin(), other->stream());
    y.register_hook(
        [&](const at::Tensor&) { backward.push_back(rpc::detail::current_stream(device(0))); });
    const auto done = rpc::detail::Fence::after(y);
    other.reset();
    done.wait();
  }
  context.backward({y.sum()});
  CHECK(backward == forward);
  CHECK(holds(rpc::autograd::gradient(context.id(), x), 8));
}

TEST_CASE("A gradient is not added to while another stream has yet to read it",
          "[device_training]") {
  device_group(serve);
  const at::Tensor x = make_leaf(torch::ones({3}), device(0));
  const at::Tensor z = make_leaf(torch::ones({3}), device(0));
  const rpc::autograd::Context context;
  const at::Tensor twice_used = x * 1;
  const at::Tensor earlier = twice_used * 3;
  const at::Tensor aside = on_other_stream(z, [&] { return z * 2; });
  context.backward({((twice_used + aside) * 5).sum() + earlier.sum()});
  CHECK(holds(rpc::autograd::gradient(context.id(), x), 8));
  CHECK(holds(rpc::autograd::gradient(context.id(), z), 10));
}

TEST_CASE("A fetched tensor's gradient lands on its owner's device", "[device_training]") {
  device_group(serve);
  const int owner = GENERATE(kSwapped, kCrossed);
  const Weight weight = rpc::remote<&make_leaf>(owner, torch::ones({3}), device(0));
  const rpc::autograd::Context context;
  const at::Tensor fetched = weight.to_here();
  CHECK(fetched.device() == (owner == kSwapped ? device(1) : at::kCPU));
  context.backward({(fetched * 3).sum()});
  CHECK(rpc::rpc_sync<&gradient_of>(owner, weight) ==
        std::pair(device(0), std::vector<float>(3, 3)));
}

TEST_CASE("Weights on devices train, are saved and resume as in one process", "[device_training]") {
  device_group(serve);
  const Chain chain;
  const at::Tensor x = torch::randn({3, 4});
  const auto options = torch::optim::AdamOptions(0.01);
  torch::optim::Adam local(chain.twins, options);
  const ScratchFolder folder;
  const OtherStream other(device(0));
  for (int step = 0; step < 3; ++step) {
    rpc::DistributedOptimizer optimizer(chain.weights, options);
    if (step > 0) {
      optimizer.load(folder / "checkpoint");
    }
    const rpc::autograd::Context context;
    context.backward({chain.forward(x.to(device(0))).mean()});
    optimizer.step(context);
    optimizer.save(folder / "checkpoint");

    local.zero_grad();
    chain.forward_twin(x).mean().backward();
    local.step();
  }
  for (size_t i = 0; i < chain.weights.size(); ++i) {
    CHECK(is_near(describe(chain.weights[i].to_here()).second, chain.twins[i]));
  }
}

TEST_CASE("With no map, a module's inputs go to its device and its outputs to the CPU",
          "[remote_modules]") {
  device_group(serve);
  const rpc::RemoteModule<Where> module(rpc::Placement(kUnmapped, device(1)));
  const int64_t size = SMALL_OR_LARGE;
  const at::Tensor x = torch::rand({size}, torch::requires_grad());
  const at::Tensor y = torch::rand({size});

  const rpc::autograd::Context context;
  const auto [product, devices] = module.forward(std::vector{x, y});
  CHECK(devices == std::vector(2, device(1)));
  CHECK(product.is_cpu());
  CHECK(product.allclose(x * y));
  context.backward({product.sum()});
  CHECK(rpc::autograd::gradient(context.id(), x).equal(y));
}

TEST_CASE("With a map to its device, a module's tensors follow that", "[remote_modules]") {
  device_group(serve);
  const rpc::RemoteModule<Where> module(rpc::Placement(kSwapped, device(1)));
  const auto [product, devices] =
      module.forward(std::vector{pending(2, 5, device(0)), torch::tensor(3.0F)});
  CHECK(devices == std::vector<c10::Device>{device(1), at::kCPU});
  CHECK(product.device() == device(0));
  CHECK(holds(product, 6));
}

TEST_CASE("A pipeline's stages may be on devices, with or without maps",
          "[remote_modules][device_training]") {
  device_group(serve);
  const std::vector<rpc::Placement> places{
      {kSwapped, device(1)}, {kUnmapped, device(1)}, {kCrossed, at::kCPU}, {kUnmapped, device(0)}};
  std::vector<at::Tensor> twins;
  std::vector<rpc::Pipeline::Stage> stages;
  at::Tensor expected = torch::randn({6, 4});
  const at::Tensor x = expected.to(GENERATE(false, true) ? device(0) : at::kCPU);
  for (const rpc::Placement& place : places) {
    twins.push_back(make_leaf(torch::randn({4, 4}), at::kCPU));
    stages.emplace_back(rpc::RemoteModule<Dense>(place, describe(twins.back()).second));
    expected = layer(expected, twins.back());
  }
  expected.sum().backward();

  const rpc::Pipeline pipeline(stages, 3);
  const rpc::autograd::Context context;
  const at::Tensor y = pipeline(x);
  CHECK(y.is_cpu());
  CHECK(is_near(describe(y).second, expected));
  context.backward({y.sum()});
  const std::vector<Weight> weights = pipeline.parameters();
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto [there, found] = rpc::rpc_sync<&gradient_of>(weights[i].owner(), weights[i]);
    CHECK(there == places[i].device);
    CHECK(is_near(found, twins[i].grad()));
  }
}

}  // namespace
}  // namespace training
