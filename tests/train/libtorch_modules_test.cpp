// Remote modules that are libtorch's own, or come from TorchScript files.

#include <torch/csrc/jit/api/module.h>

#include "support/files.h"
#include "train/spread_weights.h"

namespace tensorcall::test {
namespace libtorch_modules {

namespace nn = torch::nn;

nn::Sequential make_network(int64_t width) {
  return nn::Sequential(nn::Flatten(), nn::Linear(12, width), nn::Tanh(), nn::Linear(width, 2));
}

void serve(Setup& worker) {
  worker.registry.add_module<nn::Conv2d, nn::Conv2dOptions>()
      .add_module<nn::ConvTranspose1d, nn::ConvTranspose1dOptions>()
      .add_module<nn::LayerNorm, nn::LayerNormOptions>()
      .add_module<nn::AdaptiveAvgPool2d, nn::AdaptiveAvgPool2dOptions>()
      .add_module<nn::Sequential>()
      .add_module<ScriptModule<>, std::string>()
      .add<&make_network>();
}

template <class Holder, class Options>
void check_like_local(const Options& options, const at::Tensor& x) {
  Holder local(options);
  const RemoteModule<Holder> remote(1, options);
  remote.load_state_dict(local->named_parameters());
  CHECK(remote(x).allclose(local(x), 1e-4, 1e-5));
}

template <class Options>
Options sent(const Options& options) {
  Writer out;
  out.write(options);
  return Reader(std::move(out).take()).read<Options>();
}

TEST_CASE("libtorch's modules are made from their options", "[remote_modules]") {
  shared_cluster(2, serve);
  const at::Tensor x = torch::randn({3, 2, 5, 6});
  check_like_local<nn::Conv2d>(
      nn::Conv2dOptions(2, 4, {3, 1}).padding(torch::kSame).padding_mode(torch::kReflect), x);
  check_like_local<nn::Conv2d>(
      nn::Conv2dOptions(2, 4, 2).stride({2, 1}).padding({0, 2}).groups(2).bias(false), x);
  check_like_local<nn::ConvTranspose1d>(
      nn::ConvTranspose1dOptions(5, 2, 3).stride(2).output_padding(1), x[0]);
  check_like_local<nn::LayerNorm>(nn::LayerNormOptions({5, 6}).eps(0.5), x);
  check_like_local<nn::AdaptiveAvgPool2d>(nn::AdaptiveAvgPool2dOptions({2, std::nullopt}), x);

  auto layer = nn::TransformerEncoderLayerOptions(8, 2).activation(torch::kGELU);
  CHECK(std::holds_alternative<torch::enumtype::kGELU>(sent(layer).activation()));
  CHECK(sent(nn::TransformerOptions(16, 4)).nhead() == 4);
  CHECK(sent(nn::FractionalMaxPool2dOptions(2).output_ratio(0.5)).output_ratio().value()->at(1) ==
        0.5);
  layer.activation([](const at::Tensor& input) { return input; });
  CHECK_FAILS(sent(layer), UsageError, "activation", "cannot be sent");
}

TEST_CASE("A Sequential that a function builds is a remote module and a stage",
          "[remote_modules]") {
  shared_cluster(2, serve);
  const RemoteModule<nn::Sequential> network(remote<&make_network>(1, 5));
  nn::Sequential local = make_network(5);
  network.load_state_dict(local->named_parameters());
  const at::Tensor x = torch::randn({4, 3, 4});
  CHECK(Pipeline({network}, 2)(x).allclose(local->forward(x), 1e-4, 1e-5));

  DistributedOptimizer optimizer(network.parameters(), torch::optim::SGDOptions(1));
  const autograd::Context context;
  context.backward({network(x).sum()});
  optimizer.step(context);
  CHECK(network.state_dict()["3.bias"].allclose(local->named_parameters()["3.bias"] - 4));
  CHECK_FAILS(RemoteModule<nn::Sequential>(remote<&make_network>(1, -1)), RemoteError, "negative");
}

TEST_CASE("A TorchScript file trains, with its names, buffers and mode", "[remote_modules]") {
  shared_cluster(2, serve);
  torch::jit::Module inner("Inner");
  inner.register_attribute("training", c10::BoolType::get(), true);
  inner.register_parameter("weight", torch::full({2}, 3.F).requires_grad_(), /*is_buffer=*/false);
  inner.register_buffer("calls", torch::zeros({}));
  inner.define(R"(
    def forward(self, x):
        if self.training:
            self.calls = self.calls + 1
        return x * self.weight
  )");
  torch::jit::Module outer("Outer");
  outer.register_attribute("training", c10::BoolType::get(), true);
  outer.register_module("inner", inner);
  outer.define("def forward(self, x):\n    return self.inner.forward(x)\n");
  const ScratchFolder folder;
  outer.save(folder / "script.pt");

  const RemoteModule<ScriptModule<>> script(1, folder / "script.pt");
  DistributedOptimizer optimizer(script.parameters(), torch::optim::SGDOptions(1));
  const at::Tensor x = torch::ones({2});
  for (int step = 0; step < 2; ++step) {
    const autograd::Context context;
    context.backward({script(x).sum()});
    optimizer.step(context);
  }
  script.eval();
  CHECK(script(x).equal(x));
  CHECK(script.state_dict()["inner.calls"].item<int>() == 2);

  write_file(folder / "text.pt", "This is no archive.");
  CHECK_FAILS(RemoteModule<ScriptModule<>>(1, folder / "text.pt"), Error, "text.pt", "TorchScript");
}

}  // namespace libtorch_modules
}  // namespace tensorcall::test
