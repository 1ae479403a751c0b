// Pipelines with side inputs, losses, tied weights and replicas, beside the same modules in one
// process.

#include <future>

#include "support/autocast.h"
#include "support/files.h"
#include "train/spread_weights.h"

namespace tensorcall::test {
namespace pipeline_step {

using torch::nn::Linear;

struct Tagged {
  at::Tensor rows;
  std::string tag;
};

/// Takes a struct and returns a tuple.
struct Front : torch::nn::Module {
  std::tuple<at::Tensor, int64_t> forward(const Tagged& input) {
    return {line(input.rows).tanh(), std::ssize(input.tag)};
  }
  Linear line = register_module("front", Linear(3, 3));
};

/// Takes that tuple's elements and a side input, and changes its input in place.
struct Middle : torch::nn::Module {
  at::Tensor forward(at::Tensor x, int64_t factor, const at::Tensor& mask) {
    return line(x.mul_(factor)) * mask;
  }
  Linear line = register_module("middle", Linear(3, 3));
};

struct Back : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x, const at::Tensor& mixer, const RRef<double>& shift) {
    return line(x.matmul(mixer)) + shift.to_here();
  }
  Linear line = register_module("back", Linear(3, 3));
};

/// Draws random numbers, and has buffers that its forward both reads and changes.
struct Noisy : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    return torch::dropout(norm(line(x.relu_())) * calls.add_(1).clone(), 0.5, true);
  }
  Linear line = register_module("line", Linear(3, 3));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(3));
  at::Tensor calls = register_buffer("calls", torch::zeros({}));
  at::Tensor alias = register_buffer("alias", calls);
};

/// Counts the activations that the graph keeps, and notes the order of its passes.
struct Counting : torch::nn::Module {
  explicit Counting(int64_t failing_row) : fails_at(failing_row) {}

  at::Tensor forward(const at::Tensor& x) {
    if (x[0].item<int64_t>() == fails_at) {
      throw std::runtime_error("a bad row");
    }
    order += 'F';
    const at::Tensor saved = x.detach() * 0 + 1;
    std::erase_if(activations, [](const auto& storage) { return storage.expired(); });
    activations.push_back(saved.storage().getWeakStorageImpl());
    most_held = std::max(most_held, std::ssize(activations));
    at::Tensor result = x + (weight * saved) * 0;
    result.register_hook([this](const at::Tensor& /*gradient*/) { order += 'B'; });
    return result;
  }
  std::pair<std::string, int64_t> report() const { return {order, most_held}; }

  int64_t fails_at;
  std::string order;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> activations;
  int64_t most_held = 0;
  at::Tensor weight = register_parameter("weight", torch::ones({1}));
};

at::Tensor mean_loss(const at::Tensor& output, const at::Tensor& target) {
  return torch::mse_loss(output.to(at::kFloat), target);
}

at::Tensor masked_loss(const at::Tensor& output, const at::Tensor& mask, double count) {
  return (output.square() * mask).sum() / count;
}

at::Tensor plain_sum(const at::Tensor& output) {
  return output.sum();
}

at::Tensor unregistered(const at::Tensor& output) {
  return output.sum();
}

at::Tensor no_scalar(const at::Tensor& output) {
  return output;
}

at::Tensor gradient_of(const RRef<at::Tensor>& weight) {
  return autograd::gradient(*autograd::current_context(), weight.local_value());
}

uint64_t owned_values() {
  return current_agent().stats().owned_rrefs;
}

void serve(Setup& worker) {
  torch::set_num_threads(1);
  worker.registry.add_module<Linear, int64_t, int64_t>()
      .add_module<Front>()
      .add_module<Middle>()
      .add_module<Back>()
      .add_module<Noisy>()
      .add_module<Counting, int64_t>()
      .add<&Counting::report, &mean_loss, &masked_loss, &plain_sum, &no_scalar, &gradient_of,
           &owned_values>();
}

Tensors gradients_of(const TensorRefs& weights) {
  Tensors gradients;
  for (const RRef<at::Tensor>& weight : weights) {
    gradients.push_back(rpc_sync<&gradient_of>(weight.owner(), weight));
  }
  return gradients;
}

bool are_near(const Tensors& a, const Tensors& b) {
  return std::ranges::equal(a, b, [](const at::Tensor& x, const at::Tensor& y) {
    return x.defined() && x.allclose(y, 1e-4, 1e-5);
  });
}

/// The same values in this process, as leaves.
Tensors twins_of(const TensorRefs& weights) {
  Tensors twins = values_of(weights);
  std::ranges::for_each(twins, [](const at::Tensor& twin) { twin.requires_grad_(); });
  return twins;
}

at::Tensor two_lines(const at::Tensor& x, const Tensors& w) {
  return torch::linear(torch::linear(x, w[0], w[1]), w[2], w[3]);
}

TEST_CASE("Stages pass any values, and a step gives the whole batch's gradients", "[pipeline]") {
  shared_cluster(3, serve);
  const Pipeline pipeline(
      {RemoteModule<Front>(0), {RemoteModule<Middle>(1), {2}}, {RemoteModule<Back>(2), {1, 3}}},
      GENERATE(1, 3, 50), {.recompute = GENERATE(false, true)});
  const TensorRefs weights = pipeline.parameters();
  const RRef<double> shift = make_rref(0.5);

  for (const int64_t rows : {7, 3}) {  // With 3 rows, only `whole` keeps the mixer from being cut.
    const at::Tensor x = torch::randn({rows, 3}).requires_grad_();
    const at::Tensor mixer = torch::randn({3, 3}).requires_grad_();
    const at::Tensor mask = torch::rand({rows, 1}).requires_grad_();
    const at::Tensor target = torch::randn({rows, 3});
    Tensors w = twins_of(weights);
    const at::Tensor front = torch::linear(x, w[0], w[1]).tanh();
    const at::Tensor middle = torch::linear(front * 2, w[2], w[3]) * mask;
    const at::Tensor output = torch::linear(middle.matmul(mixer), w[4], w[5]) + 0.5;
    const at::Tensor loss = mean_loss(output, target);
    w.insert(w.end(), {x, mixer, mask});
    const Tensors expected = torch::autograd::grad({loss}, w);

    const Tagged batch{x, "ab"};
    CHECK(pipeline(batch, whole(mixer), mask, shift).allclose(output, 1e-4, 1e-5));
    for (const bool alternates : {true, false}) {
      const autograd::Context context;
      double found = 0;
      if (alternates) {
        found = pipeline.forward_backward<&mean_loss>(batch, whole(mixer), mask, shift, target);
      } else {
        const at::Tensor root = pipeline.loss<&mean_loss>(batch, whole(mixer), mask, shift, target);
        context.backward({root});
        found = root.item<double>();
      }
      CHECK_THAT(found, Catch::Matchers::WithinRel(loss.item<double>(), 1e-5));
      Tensors gradients = gradients_of(weights);
      for (const at::Tensor& input : {x, mixer, mask}) {
        gradients.push_back(autograd::gradient(context.id(), input));
      }
      CHECK(are_near(gradients, expected));
    }
  }
}

TEST_CASE("A pipeline joins a result of any type, and refuses what does not fit", "[pipeline]") {
  shared_cluster(3, serve);
  const RemoteModule<Front> front(1);
  const RemoteModule<Middle> middle(2);
  const RemoteModule<Linear> line(2, 3, 3);
  const at::Tensor x = torch::randn({4, 3});
  const Tagged batch{x, "abc"};
  const auto [rows, size] = Pipeline({front}, 2).forward<std::tuple<at::Tensor, int64_t>>(batch);
  CHECK((rows.allclose(std::get<0>(front(batch))) && size == 3));

  CHECK_FAILS(Pipeline({front, line}, 2), UsageError, "stage 1 takes (tensor)", "tuple");
  CHECK_FAILS(Pipeline({front, {middle, {1, 2}}}, 2), UsageError, "stage 1", "side inputs");
  CHECK_FAILS(Pipeline({front}, 2)(batch), UsageError, "forward<Result>");
  const Pipeline pipeline({front, middle}, 2);
  CHECK(pipeline(batch, torch::zeros({1, 3})).equal(torch::zeros({4, 3})));
  CHECK_FAILS(pipeline(batch), UsageError, "stage 1 wants argument 1");
  CHECK_FAILS(pipeline(batch, 2.0), UsageError, "to be tensor", "f64");
  CHECK_FAILS(pipeline(batch, x, x), UsageError, "no stage takes argument 2");
  CHECK_FAILS(pipeline(batch, torch::ones({3})), UsageError, "[3]", "4 rows", "whole");
  CHECK_FAILS(pipeline.forward_backward<&plain_sum>(batch, x), UsageError, "Context");

  const autograd::Context context;
  // The target must not be taken for the mask that was left out.
  CHECK_FAILS(pipeline.forward_backward<&mean_loss>(batch, x), UsageError, "stage 1 wants");
  CHECK_FAILS(pipeline.forward_backward<&unregistered>(batch, x), Error, "unregistered",
              "Registry");
  CHECK_FAILS(pipeline.forward_backward<&no_scalar>(batch, x), Error, "one real number");
  CHECK_FAILS(Pipeline({line}, 2).forward_backward<&plain_sum>(torch::ones({0, 3})), UsageError,
              "no rows");
}

TEST_CASE("Summed losses and several steps in one context add up", "[pipeline]") {
  shared_cluster(3, serve);
  const Pipeline pipeline({RemoteModule<Linear>(1, 3, 3), RemoteModule<Linear>(2, 3, 3)}, 3,
                          {.loss_reduction = LossReduction::Sum});
  const Tensors w = twins_of(pipeline.parameters());
  const at::Tensor x = torch::randn({5, 3});
  const at::Tensor mask = torch::tensor({0.F, 0.F, 1.F, 0.F, 1.F}).unsqueeze(1);
  const at::Tensor loss = masked_loss(two_lines(x, w), mask, 2);

  const autograd::Context context;
  for (int step = 0; step < 2; ++step) {
    CHECK_THAT(pipeline.forward_backward<&masked_loss>(x, mask, 2.0),
               Catch::Matchers::WithinRel(loss.item<double>(), 1e-5));
  }
  CHECK(are_near(gradients_of(pipeline.parameters()), torch::autograd::grad({2 * loss}, w)));
}

TEST_CASE("Stages alternate their passes, and hold only the micro-batches in flight",
          "[pipeline]") {
  shared_cluster(3, serve);
  const bool recompute = GENERATE(false, true);
  const std::vector modules{RemoteModule<Counting>(0, -1), RemoteModule<Counting>(1, -1),
                            RemoteModule<Counting>(2, -1)};
  const Pipeline pipeline({modules.begin(), modules.end()}, 6, {.recompute = recompute});
  const autograd::Context context;
  pipeline.forward_backward<&plain_sum>(torch::arange(6.0));

  using Report = std::pair<std::string, int64_t>;
  const auto report = [&](int stage) {
    return modules[stage].rref().rpc_sync<&Counting::report>();
  };
  CHECK(report(0) == (recompute ? Report("FFFFBFFBFFBFFBFBFB", 1) : Report("FFFBFBFBFBBB", 3)));
  CHECK(report(1) == (recompute ? Report("FFFBFFBFFBFFBFFBFB", 1) : Report("FFBFBFBFBFBB", 2)));
  CHECK(report(2) == Report("FBFBFBFBFBFB", 1));
}

TEST_CASE("Recomputation repeats dropout and changes buffers once, bit for bit", "[pipeline]") {
  shared_cluster(3, serve);
  const at::Tensor x = torch::linspace(-1, 2, 48).sin().view({16, 3});
  const auto train = [&](bool recompute) {
    manual_seed(3);
    const Pipeline pipeline(
        {RemoteModule<Noisy>(0), RemoteModule<Noisy>(1), RemoteModule<Noisy>(2)}, 4,
        {.recompute = recompute});
    DistributedOptimizer optimizer(pipeline.parameters(), torch::optim::SGDOptions(1e-4));
    for (int step = 0; step < 2; ++step) {
      const autograd::Context context;
      pipeline.forward_backward<&mean_loss>(x, x);
      optimizer.step(context);
    }
    return pipeline.state_dict();
  };
  const StateDict recomputed = train(true);
  CHECK(all_equal(recomputed.values(), train(false).values()));
  CHECK(recomputed["0.calls"].item<int>() == 8);
}

TEST_CASE("A training step follows autocast", "[pipeline]") {
  shared_cluster(3, serve);
  const Pipeline pipeline({RemoteModule<Linear>(1, 3, 3), RemoteModule<Linear>(2, 3, 3)}, 2,
                          {.recompute = GENERATE(false, true)});
  const Tensors w = twins_of(pipeline.parameters());
  const at::Tensor x = torch::randn({4, 3});
  const autograd::Context context;
  Tensors losses;
  {
    const Autocast autocast(at::kBFloat16);
    for (const at::Tensor& half : x.chunk(2)) {
      losses.push_back(mean_loss(two_lines(half, w), half) / 2);
    }
    CHECK_THAT(pipeline.forward_backward<&mean_loss>(x, x),
               Catch::Matchers::WithinRel((losses[0] + losses[1]).item<double>(), 1e-6));
  }
  for (const at::Tensor& loss : losses) {
    loss.backward();
  }
  CHECK(are_near(gradients_of(pipeline.parameters()),
                 {w[0].grad(), w[1].grad(), w[2].grad(), w[3].grad()}));
}

TEST_CASE("Tied weights train as one, and stay equal through steps and loads", "[pipeline]") {
  shared_cluster(3, serve);
  const RemoteModule<Linear> last(GENERATE(1, 2), 3, 3);
  const Pipeline pipeline({RemoteModule<Linear>(1, 3, 3), last}, 2,
                          {.tied = {{"0.weight", "1.weight"}}});
  const auto are_tied = [&] {
    const StateDict state = pipeline.state_dict();
    return state["0.weight"].equal(state["1.weight"]);
  };
  CHECK(are_tied());
  const TensorRefs weights = pipeline.parameters();
  REQUIRE(weights.size() == 3);
  const Tensors w = twins_of(weights);
  torch::optim::Adam local(w, 0.1);
  DistributedOptimizer optimizer(weights, torch::optim::AdamOptions(0.1));
  optimizer.set_max_gradient_norm(0.01);
  const ScratchFile checkpoint;
  optimizer.save(checkpoint.path());
  const StateDict start = pipeline.state_dict();

  const at::Tensor x = torch::randn({5, 3});
  for (int step = 0; step < 4; ++step) {
    local.zero_grad();
    mean_loss(two_lines(x, {w[0], w[1], w[0], w[2]}), x).backward();
    const double norm = torch::nn::utils::clip_grad_norm_(w, 0.01);
    local.step();
    const autograd::Context context;
    if (step % 2 == 0) {
      pipeline.forward_backward<&mean_loss>(x, x);
    } else {
      context.backward({mean_loss(pipeline(x), x)});
    }
    CHECK_THAT(optimizer.gradient_norm(context.id()), Catch::Matchers::WithinRel(norm, 1e-4));
    optimizer.step(context);
    CHECK(are_tied());
  }
  CHECK(are_near(values_of(weights), w));

  optimizer.load(checkpoint.path());
  CHECK(all_equal(pipeline.state_dict().values(), start.values()));
  StateDict state = pipeline.state_dict();
  state["1.weight"].add_(1);
  CHECK_FAILS(pipeline.load_state_dict(state), CheckpointError, "different values");
  CHECK_FAILS(last.load_state_dict(last.state_dict()), CheckpointError, "load the pipeline");
  state.erase("0.weight");
  pipeline.load_state_dict(state);
  CHECK(are_tied());
  CHECK(weights[0].to_here().equal(state["1.weight"]));
}

TEST_CASE("Weights that cannot be tied are refused, and so is a step on a copy", "[pipeline]") {
  shared_cluster(3, serve);
  const std::vector<Pipeline::Stage> stages{RemoteModule<Linear>(1, 3, 3),
                                            RemoteModule<Linear>(2, 3, 3)};
  CHECK_FAILS(Pipeline(stages, 1, {.tied = {{"weight", "1.weight"}}}), UsageError, "no parameter");
  CHECK_FAILS(Pipeline(stages, 1, {.tied = {{"0.bias", "1.weight"}}}), UsageError, "Float[3, 3]");
  DistributedOptimizer early(Pipeline(stages, 1).parameters(), torch::optim::SGDOptions(1));
  const Pipeline pipeline(stages, 1, {.tied = {{"0.bias", "1.bias"}}});
  CHECK_FAILS(Pipeline(stages, 1, {.tied = {{"1.bias", "0.bias"}}}), UsageError, "is a copy");
  const autograd::Context context;
  pipeline.forward_backward<&plain_sum>(torch::ones({1, 3}));
  CHECK_FAILS(early.step(context), Error, "make the Pipeline first");
}

TEST_CASE("A step that fails names the stage's worker, and ends on all stages", "[pipeline]") {
  ProcessCluster cluster(4, serve);
  const auto all_owned = [] {
    return rpc_sync<&owned_values>(1) + rpc_sync<&owned_values>(2) + rpc_sync<&owned_values>(3);
  };
  for (const int failing : {1, 2, 3}) {
    {
      const auto stage = [&](int rank) {
        return RemoteModule<Counting>(rank, rank == failing ? 4 : -1);
      };
      const Pipeline pipeline({stage(1), stage(2), stage(3)}, 8);
      const autograd::Context context;
      const auto error =
          error_of<RemoteError>([&] { pipeline.forward_backward<&plain_sum>(torch::arange(8.0)); });
      CHECK(error.worker() == "worker" + std::to_string(failing));
      CHECK(error.message() == "a bad row");
      CHECK(pipeline.forward_backward<&plain_sum>(torch::arange(4.0)) == 1.5);
    }
    CHECK(eventually([&] { return all_owned() == 0; }));
  }

  const auto line = [](int rank) { return RemoteModule<Linear>(rank, 3, 3); };
  const Pipeline pipeline({line(1), line(2), line(3)}, 4);
  cluster.kill(3);
  const autograd::Context context;
  const auto train = [&] { pipeline.forward_backward<&plain_sum>(torch::ones({4, 3})); };
  CHECK(error_of<PeerLostError>(train).worker() == "worker3");
}

TEST_CASE("A step ends although its micro-batches are over the limits", "[pipeline]") {
  const ProcessCluster cluster(3, [](Setup& worker) {
    serve(worker);
    worker.options.limits.max_queued_bytes = 64 << 10;
    if (worker.options.rank == 1) {
      worker.options.limits.max_message_bytes = 1 << 20;
    }
  });
  const Pipeline pipeline({RemoteModule<Linear>(1, 3, 3), RemoteModule<Linear>(2, 3, 3)}, 4);
  const auto train = [&](int64_t rows) {
    const autograd::Context context;
    return pipeline.forward_backward<&plain_sum>(torch::ones({rows, 3}));
  };
  CHECK_THAT(train(40'000), Catch::Matchers::WithinRel(10'000 * train(4), 1e-2));
  CHECK_FAILS(train(400'000), Error, "max_message_bytes");
}

/// Each stage has a group of its own, with the same stage of the other pipeline.
struct ReplicatedLine : torch::nn::Module {
  void replicate(int replica, const std::string& init_method) {
    Options options;
    options.rank = replica;
    options.world_size = 2;
    options.init_method = init_method;
    ddp.emplace(line, init_process_group(options));
  }
  at::Tensor forward(const at::Tensor& x) const {
    total.add_(x.detach().sum());
    return ddp->forward(x);
  }

  Linear line = register_module("line", Linear(3, 3));
  at::Tensor total = line->register_buffer("total", torch::zeros({}));
  std::optional<DistributedDataParallel<Linear>> ddp;
};

TEST_CASE("Replicas of a pipeline average each stage's gradients over Gloo", "[pipeline]") {
  const bool recompute = GENERATE(false, true);
  const ProcessCluster cluster(4, [](Setup& worker) {
    serve(worker);
    worker.registry.add_module<ReplicatedLine>().add<&ReplicatedLine::replicate>();
  });
  const std::array<FreePort, 2> ports;
  std::vector<RemoteModule<ReplicatedLine>> modules;
  std::vector<Future<void>> joined;
  joined.reserve(4);
  for (int rank = 0; rank < 4; ++rank) {
    joined.push_back(modules.emplace_back(rank).rref().rpc_async<&ReplicatedLine::replicate>(
        rank / 2, ports.at(rank % 2).init_method()));
  }
  wait_all(joined);
  // They cut their batches differently, which works only if each averages once in a step.
  const PipelineOptions tied{.recompute = recompute, .tied = {{"0.line.bias", "1.line.bias"}}};
  const std::array pipelines{Pipeline({modules[0], modules[1]}, 2, tied),
                             Pipeline({modules[2], modules[3]}, 3, tied)};

  const at::Tensor x = torch::randn({2, 6, 3});
  const Tensors w = twins_of(pipelines[0].parameters());
  torch::optim::SGD local(w, 0.1);
  for (int step = 0; step < 2; ++step) {
    local.zero_grad();
    mean_loss(two_lines(x, {w[0], w[1], w[2], w[1]}), x).backward();
    local.step();
  }
  const auto drive = [&](int replica) {
    const Pipeline& pipeline = pipelines.at(replica);
    DistributedOptimizer optimizer(pipeline.parameters(), torch::optim::SGDOptions(0.1));
    for (int step = 0; step < 2; ++step) {
      const autograd::Context context;
      pipeline.forward_backward<&mean_loss>(x[replica], x[replica]);
      optimizer.step(context);
    }
  };
  auto other = std::async(std::launch::async, drive, 1);
  drive(0);
  other.get();
  CHECK(are_near(values_of(pipelines[0].parameters()), w));
  CHECK(all_equal(pipelines[0].state_dict().values(), pipelines[1].state_dict().values()));
}

}  // namespace pipeline_step
}  // namespace tensorcall::test
