
#include "train/spread_weights.h"

namespace tensorcall::test {
namespace {

using torch::nn::Linear;

struct Scored {
  at::Tensor scores;
  std::string label;
};

struct Net : torch::nn::Module {
  explicit Net(int64_t width) : layer(register_module("layer", Linear(width, 2))) {
    if (width > 100) {
      throw std::length_error("too wide");
    }
    to(torch::kDouble);
    const torch::NoGradGuard no_graph;
    for (const at::Tensor& weight : parameters()) {
      weight.copy_(first_weight(1, weight.numel()).view_as(weight));
    }
  }
  Net(int64_t width, const std::string& given_name) : Net(width) { name = given_name; }

  Scored forward(const at::Tensor& x, double scale, const std::vector<at::Tensor>& offsets) {
    calls += 1;
    return {layer(x).tanh() * gain * scale + torch::stack(offsets).sum(0),
            name + (layer->is_training() ? " trains on " : " evaluates on ") + host};
  }

  int64_t calls_served() const { return calls.item<int64_t>(); }

  std::string name = "net";
  std::string host = get_worker_info().name;
  at::Tensor gain = register_parameter("gain", torch::empty({2}));
  at::Tensor calls = register_buffer("calls", torch::zeros({}));
  Linear layer;
};

at::Tensor sample_input() {
  return first_weight(0, 12).detach().view({4, 3});
}

std::string label_of(const RemoteModule<Net>& net) {
  return net(sample_input(), 1, Tensors{torch::zeros({2})}).label;
}

struct Weightless : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) const { return x; }
};

void serve_modules(Setup& worker) {
  torch::manual_seed(worker.rank);
  worker.registry.add_module<Net, int64_t>()
      .add_module<Net, int64_t, std::string>()
      .add_module<Linear, int64_t, int64_t>()
      .add_module<Weightless>()
      .add<&Net::calls_served, &label_of>();
}

TEST_CASE("A module lives where it is placed", "[remote_modules]") {
  shared_cluster(3, serve_modules);
  CHECK(label_of(RemoteModule<Net>("worker1", 3)) == "net trains on worker1");
  CHECK(label_of(RemoteModule<Net>("worker2/cpu", 3, "bob")) == "bob trains on worker2");
  CHECK(label_of(RemoteModule<Net>(2, 3)) == "net trains on worker2");
  CHECK(label_of(RemoteModule<Net>({1, "cpu"}, 3)) == "net trains on worker1");
  CHECK(label_of(RemoteModule<Net>(get_worker_info(), 3)) == "net trains on worker0");

  const RemoteModule<Linear> linear({"worker1", torch::kCPU}, 5, 7);
  CHECK(linear.owner().name == "worker1");
  CHECK(linear(torch::ones({2, 5})).sizes() == at::IntArrayRef{2, 7});
}

TEST_CASE("A module that cannot be made is an error at once", "[remote_modules]") {
  shared_cluster(3, serve_modules);
  CHECK_FAILS(RemoteModule<Net>("", 3), UsageError, "names no worker");
  CHECK_FAILS(RemoteModule<Net>("/cpu", 3), UsageError, "names no worker");
  for (const std::string device : {"", "gpu", "cuda:", "cuda:-1", "cpu/0"}) {
    CHECK_FAILS(RemoteModule<Net>("worker1/" + device, 3), UsageError, "is not a device");
  }
  CHECK_FAILS(RemoteModule<Net>("nobody/cpu", 3), UsageError, "nobody");
  CHECK_FAILS(RemoteModule<Net>(3, 3), UsageError, "3");
  CHECK_FAILS(RemoteModule<Net>("worker1/cuda:99", 3), RemoteError, "worker1", "cuda:99");
  CHECK_FAILS(RemoteModule<Weightless>("worker1/cuda:99"), RemoteError, "cuda:99");
  CHECK_FAILS(RemoteModule<Net>("worker1", 101), RemoteError, "worker1", "too wide");
  CHECK_FAILS(RemoteModule<Net>("worker1", 0.5), ProtocolError, "(float)", "(integer)");
  CHECK_FAILS(RemoteModule<torch::nn::Tanh>("worker1"), ProtocolError, "Tanh", "not registered");
}

TEST_CASE("A remote forward gives the local outputs, gradients and step", "[remote_modules]") {
  shared_cluster(3, serve_modules);
  const at::Tensor x = sample_input().requires_grad_();
  const Tensors offsets{first_weight(3, 2), torch::ones({2}, torch::kDouble)};
  Net local(3);
  const at::Tensor expected = local.forward(x, 1.5, offsets).scores;
  expected.square().sum().backward();
  torch::optim::SGD(local.parameters(), 0.1).step();

  const RemoteModule<Net> net("worker1", 3);
  DistributedOptimizer optimizer(net.parameters(), torch::optim::SGDOptions(0.1));
  const autograd::Context context;
  const bool blocking = GENERATE(true, false);
  const Scored scored =
      blocking ? net.forward(x, 1.5, offsets) : net.forward_async(x, 1.5, offsets).get();
  CHECK(all_close({scored.scores}, {expected}));
  context.backward({scored.scores.square().sum()});
  CHECK(
      all_close({autograd::gradient(context.id(), x), autograd::gradient(context.id(), offsets[0])},
                {x.grad(), offsets[0].grad()}));
  optimizer.step(context);
  CHECK(all_close(values_of(net.parameters()), local.parameters()));
}

TEST_CASE("Parameters and buffers are listed with or without submodules", "[remote_modules]") {
  shared_cluster(3, serve_modules);
  const RemoteModule<Net> net("worker1", 3);
  std::vector<std::string> names;
  for (const auto& [name, ref] : net.named_parameters()) {
    names.push_back(name);
    CHECK(ref.owner().name == "worker1");
  }
  CHECK(names == std::vector<std::string>{"gain", "layer.weight", "layer.bias"});
  CHECK(net.named_buffers().at(0).first == "calls");

  const TensorRefs own = net.parameters(/*recurse=*/false);
  REQUIRE(own.size() == 1);
  DistributedOptimizer optimizer(own, torch::optim::SGDOptions(1));
  const Tensors before = values_of(net.parameters());
  const autograd::Context context;
  context.backward({net(sample_input(), 1, Tensors{torch::zeros({2})}).scores.sum()});
  optimizer.step(context);
  const Tensors after = values_of(net.parameters());
  CHECK_FALSE(after[0].equal(before[0]));
  CHECK(after[1].equal(before[1]));
  CHECK(net.buffers().at(0).to_here().item<int64_t>() == 1);
}

TEST_CASE("A module has changed its mode on return, after earlier calls", "[remote_modules]") {
  shared_cluster(3, serve_modules);
  const RemoteModule<Net> net("worker1", 3);
  const at::Tensor large = torch::zeros({200'000, 3}, torch::kDouble);
  const Future<Scored> earlier = net.forward_async(large, 1, Tensors{torch::zeros({2})});
  net.eval();
  CHECK(rpc_sync<&label_of>(2, net) == "net evaluates on worker1");
  CHECK(earlier.get().label == "net trains on worker1");
  CHECK_FALSE(net.is_training());
  net.train();
  CHECK(rpc_sync<&label_of>(2, net) == "net trains on worker1");
  CHECK(net.is_training());
}

TEST_CASE("A sent handle and one built from a reference drive the same module",
          "[remote_modules]") {
  shared_cluster(3, serve_modules);
  const RemoteModule<Net> net("worker1", 3);
  rpc_sync<&label_of>(2, net);
  rpc_sync<&label_of>(1, net);
  label_of(RemoteModule<Net>(net.rref()));
  CHECK(net.rref().rpc_sync<&Net::calls_served>() == 3);

  const auto mine = std::make_shared<Net>(3);
  CHECK(rpc_sync<&label_of>(2, RemoteModule<Net>(make_rref(mine))) == "net trains on worker0");
  CHECK(mine->calls_served() == 1);
}

template <class M>
constexpr int kLocalOperations =
    int{requires(M& m) { m.to(torch::kDouble); }} + int{requires(M& m) { m.to(torch::kCPU); }} +
    int{requires(M& m) { m.zero_grad(); }} + int{requires(M& m) { m.clone(); }} +
    int{requires(M& m) { m.register_parameter("p", at::Tensor()); }} +
    int{requires(M& m, torch::nn::Module::ModuleApplyFunction& f) { m.apply(f); }} +
    int{requires(M& m, torch::serialize::OutputArchive& out) { m.save(out); }} +
    int{requires(M& m, torch::serialize::InputArchive& in) { m.load(in); }} +
    int{std::is_convertible_v<M*, torch::nn::Module*>};

TEST_CASE("What only works on a local module does not compile on a handle", "[remote_modules]") {
  STATIC_CHECK(kLocalOperations<Net> == 9);
  STATIC_CHECK(kLocalOperations<RemoteModule<Net>> == 0);
  shared_cluster(3, serve_modules);
  CHECK_FAILS(RemoteModule<Net>("worker1", 3).rref().local_value(), UsageError, "worker1");
}

}  // namespace
}  // namespace tensorcall::test
