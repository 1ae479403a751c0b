// DistributedDataParallel under libtorch's own backward, with no agent.

#include <deque>

#include "autograd/checkpoint.h"
#include "data_parallel/replicas.h"

namespace tensorcall::test {
namespace {

/// Runs the layers that it is told to.
struct Branches : torch::nn::Module {
  Branches() {
    for (int i = 0; i < 4; ++i) {
      layers.push_back(register_module("layer" + std::to_string(i), torch::nn::Linear(4, 4)));
    }
  }

  std::tuple<at::Tensor, int> forward(at::Tensor input, const std::vector<int>& path) {
    for (const int layer : path) {
      input = layers[layer](input).tanh();
    }
    return {input, 0};
  }

  std::vector<torch::nn::Linear> layers;
};

struct Checkpointed : Branches {
  at::Tensor forward(const at::Tensor& input) {
    const Segment layer = [this](const at::Tensor& x) { return layers[1](x); };
    return checkpoint(checkpoint(layers[0](input), layer).tanh(), layer);
  }
};

struct Assorted : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) {
    const at::Tensor x = input.sum();
    return (transposed * seeded({3, 2}, 1) * x).sum() + (scalar * x).square() +
           (brain_float * x.to(at::kBFloat16)).sum() + (complex * x).abs().sum() + frozen.sum() * x;
  }

  at::Tensor transposed = register_parameter("transposed", at::zeros({2, 3}).t());
  at::Tensor scalar = register_parameter("scalar", at::zeros({}, at::kDouble));
  at::Tensor brain_float = register_parameter("brain_float", at::zeros({3}, at::kBFloat16));
  at::Tensor complex = register_parameter("complex", at::zeros({3}, at::kComplexFloat));
  at::Tensor frozen = register_parameter("frozen", at::zeros({2}), /*requires_grad=*/false);
  at::Tensor tied = register_parameter("tied", scalar);
};

int train_as_rank(const Process::Arguments& arguments) {
  at::set_num_threads(1);
  const Group group = join_group(std::stoi(arguments[0]), std::stoi(arguments[1]), arguments[2]);
  expect_training_like_one_process(group, {});
  expect_training_like_one_process(group, kTinyBuckets);
  return 0;
}

TEST_CASE("After 50 steps, replicas match one process on the joined batch", "[data_parallel]") {
  const int size = GENERATE(1, 2, 4);
  const FreePort port;
  std::deque<Process> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back(train_as_rank, Process::Arguments{std::to_string(rank), std::to_string(size),
                                                         port.init_method()});
  }
  for (Process& rank : ranks) {
    CHECK(rank.wait() == 0);
  }
}

TEST_CASE("Buffers are rank 0's at the start and after each pass, unless that is off",
          "[data_parallel]") {
  const bool broadcast = GENERATE(true, false);
  const auto make = [](int seed) {
    auto norm = with_seed(torch::nn::BatchNorm1d(4), seed);
    norm->running_mean.fill_(seed);
    norm->num_batches_tracked.fill_(seed);
    return norm;
  };
  CHECK_NOTHROW(on_ranks(2, [&](int rank, const Group& group) {
    const DistributedDataParallel ddp(make(rank), group, {.broadcast_buffers = broadcast});
    const int source = broadcast ? 0 : rank;
    torch::nn::BatchNorm1d alone = make(source);
    expect_close(ddp->buffers(), alone->buffers(), 0);

    const at::Tensor loss = loss_of(ddp(batch_of(rank)));
    loss.backward({}, /*retain_graph=*/true);
    loss.backward();
    alone(batch_of(source));
    expect_close(ddp->buffers(), alone->buffers(), 0);
    if (rank == 1) {  // Evaluating needs no other rank.
      ddp->eval();
      ddp(batch_of(0));
    }
  }));
}

TEST_CASE("Parameters of any dtype and layout are averaged, also tied or thawed ones",
          "[data_parallel]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(with_seed(std::make_shared<Assorted>(), rank), group);
    const auto alone = with_seed(std::make_shared<Assorted>(), 0);
    expect_close(ddp.parameters(), alone->parameters(), 0);
    for (const bool thawed : {false, true, true}) {
      for (Assorted* model : {&ddp.module(), alone.get()}) {
        model->frozen.set_requires_grad(thawed);
        model->zero_grad();
      }
      ddp(at::full({1}, rank + 1.0)).backward();
      ((alone->forward(at::full({1}, 1.0)) + alone->forward(at::full({1}, 2.0))) / 2).backward();
      expect_close(gradients_of(ddp.module()), gradients_of(*alone));
      expect(ddp->transposed.grad().strides() == ddp->transposed.strides(), "other strides");
    }
  }));
}

TEST_CASE("A gradient that is kept does not change in later passes", "[data_parallel]") {
  const bool set_to_none = GENERATE(true, false);
  CHECK_NOTHROW(on_ranks(2, [&](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_network(rank), group);
    loss_of(ddp(batch_of(rank))).backward();
    const at::Tensor kept = ddp.parameters()[0].grad();
    const at::Tensor copy = kept.clone();
    ddp.parameters()[0].mutable_grad().reset();
    ddp->zero_grad(set_to_none);
    loss_of(ddp(batch_of(rank, 1))).backward();
    expect_close({kept}, {copy}, 0);

    expect_close(gradients_of(ddp.module()), joined_gradients(1));
  }));
}

TEST_CASE("Buckets are summed while the backward pass is still running") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_network(rank), group, kTinyBuckets);
    loss_of(ddp(batch_of(rank))).backward();

    // Gloo numbers its collectives.
    const uint64_t before = group->getSequenceNumberForGroup();
    uint64_t at_first_layer = before;
    ddp.parameters()[0].register_hook(
        [&](const at::Tensor&) { at_first_layer = group->getSequenceNumberForGroup(); });
    loss_of(ddp(batch_of(rank))).backward();
    expect(at_first_layer >= before + 2, "the later layers' buckets had not left");
  }));
}

TEST_CASE("Sparse gradients are averaged and stay sparse", "[data_parallel]") {
  CHECK_NOTHROW(on_ranks(3, [](int, const Group& group) { expect_sparse_average(group); }));
}

TEST_CASE("A table's gradient may be sparse on one rank, and dense or absent on another",
          "[data_parallel]") {
  const auto loss = [](Lookup& model, int rank, int step) {
    if (rank == 0) {
      return loss_of(model.forward(rows_of(step)));
    }
    return step == 1 ? loss_of(model.table->weight) : loss_of(model.head->bias);
  };
  CHECK_NOTHROW(on_ranks(2, [&](int rank, const Group& group) {
    const DistributedDataParallel ddp(with_seed(std::make_shared<Lookup>(), rank), group);
    const auto alone = with_seed(std::make_shared<Lookup>(), 0);
    for (int step = 0; step < 3; ++step) {
      ddp->zero_grad();
      alone->zero_grad();
      loss(ddp.module(), rank, step).backward();
      ((loss(*alone, 0, step) + loss(*alone, 1, step)) / 2).backward();
      expect_close(gradients_of(ddp.module()), gradients_of(*alone));
    }
  }));
}

TEST_CASE("Each rank may use other parameters in each step, or none", "[data_parallel]") {
  const DataParallelOptions options = GENERATE(DataParallelOptions(), kTinyBuckets);
  // By step and rank. No one ever uses layer 3.
  const std::vector<std::vector<std::vector<int>>> paths{
      {{0}, {0}}, {{0, 1}, {1, 0}}, {{1}, {}}, {{}, {2, 2}}, {{}, {}}, {{2, 1, 0}, {0, 1, 2}}};
  CHECK_NOTHROW(on_ranks(2, [&](int rank, const Group& group) {
    const DistributedDataParallel ddp(with_seed(std::make_shared<Branches>(), rank), group,
                                      options);
    const auto alone = with_seed(std::make_shared<Branches>(), 0);
    for (const auto& step : paths) {
      const auto loss = [&](auto& model, int of) {
        return loss_of(std::get<0>(model.forward(2 * batch_of(of).requires_grad_(), step[of])));
      };
      ddp->zero_grad();
      alone->zero_grad();
      loss(ddp, rank).backward();
      ((loss(*alone, 0) + loss(*alone, 1)) / 2).backward();
      expect_close(gradients_of(ddp.module()), gradients_of(*alone));
    }
  }));
}

struct Bypass : torch::nn::Module {
  struct Output {
    std::optional<at::Tensor> value;
  };
  Output forward(const at::Tensor& x, bool uses_weight) const {
    return {uses_weight ? x * weight : x * 1};
  }

  at::Tensor weight = register_parameter("weight", torch::ones({1}));
};

TEST_CASE("A pass counts that reaches only an output inside a struct", "[data_parallel]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(std::make_shared<Bypass>(), group);
    const at::Tensor x = torch::full({1}, 4.0).requires_grad_();
    ddp(x, rank == 0).value.value_or(at::Tensor()).sum().backward();
    expect_close(gradients_of(ddp.module()), {torch::full({1}, 2.0)});
  }));
}

TEST_CASE("Under no_sync gradients add up on their own rank, and the next pass averages all",
          "[data_parallel]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(with_seed(std::make_shared<Branches>(), rank), group,
                                      kTinyBuckets);
    // The last batch reaches neither of the layers that the others do.
    const auto add_batch = [](auto& model, int of, int layer, double share) {
      const at::Tensor output = std::get<0>(model.forward(batch_of(of, layer), std::vector{layer}));
      (share * loss_of(output)).backward();
    };
    for (int step = 0; step < 2; ++step) {
      const auto own = with_seed(std::make_shared<Branches>(), 0);
      const auto joined = with_seed(std::make_shared<Branches>(), 0);
      ddp->zero_grad();
      for (int layer = 0; layer <= rank; ++layer) {
        const NoSyncGuard accumulate = ddp.no_sync();
        add_batch(ddp, rank, layer, 1);
        add_batch(*own, rank, layer, 1);
      }
      expect_close(gradients_of(ddp.module()), gradients_of(*own), 0);

      add_batch(ddp, rank, 2, 1);
      for (const auto& [of, layer] : {std::pair(0, 0), {1, 0}, {1, 1}, {0, 2}, {1, 2}}) {
        add_batch(*joined, of, layer, 0.5);
      }
      expect_close(gradients_of(ddp.module()), gradients_of(*joined));
    }
  }));
}

TEST_CASE("A layer that is recomputed twice within a pass gets its whole average",
          "[data_parallel]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(with_seed(std::make_shared<Checkpointed>(), rank), group,
                                      kTinyBuckets);
    const auto alone = with_seed(std::make_shared<Checkpointed>(), 0);
    loss_of(alone->forward(at::cat({batch_of(0), batch_of(1)}))).backward();
    for (int step = 0; step < 2; ++step) {
      ddp->zero_grad();
      loss_of(ddp(batch_of(rank))).backward();
      expect_close(gradients_of(ddp.module()), gradients_of(*alone));
    }
  }));
}

TEST_CASE("autograd::grad, and a model whose wrapper has gone, need no other rank") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    torch::nn::Sequential model = make_network(rank);
    torch::nn::Sequential alone = make_network(0);
    loss_of(alone->forward(batch_of(rank))).backward();
    at::Tensor loss;
    {
      const DistributedDataParallel ddp(model, group);
      expect_close(torch::autograd::grad({loss_of(ddp(batch_of(rank)))}, ddp.parameters()),
                   gradients_of(*alone), 0);
      loss = loss_of(ddp(batch_of(rank)));
    }
    loss.backward();
    expect_close(gradients_of(*model), gradients_of(*alone), 0);
  }));
}

TEST_CASE("Under create_graph, a penalty on the average has its gradient", "[data_parallel]") {
  const auto penalize = [](torch::nn::Module& model, const at::Tensor& loss) {
    loss.backward({}, true, /*create_graph=*/true);
    const at::Tensor penalty = model.parameters()[0].grad().square().sum();
    for (const at::Tensor& parameter : model.parameters()) {
      parameter.mutable_grad().reset();
    }
    (loss + penalty).backward();
  };
  CHECK_NOTHROW(on_ranks(2, [&](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_network(rank), group);
    penalize(ddp.module(), loss_of(ddp(batch_of(rank))));
    torch::nn::Sequential alone = make_network(0);
    penalize(*alone, loss_of(alone->forward(at::cat({batch_of(0), batch_of(1)}))));
    expect_close(gradients_of(ddp.module()), gradients_of(*alone), 1e-4);
  }));
}

TEST_CASE("Two models can share a group, in whatever order a pass reaches them",
          "[data_parallel]") {
  const DataParallelOptions options = GENERATE(DataParallelOptions(), kTinyBuckets);
  const auto loss = [](auto& first, auto& second, int rank) {
    const auto of = [&](auto& model) { return loss_of(model->forward(batch_of(rank))); };
    const at::Tensor earlier = rank == 0 ? of(first) : of(second);
    return earlier + (rank == 0 ? of(second) : of(first));
  };
  CHECK_NOTHROW(on_ranks(2, [&](int rank, const Group& group) {
    const DistributedDataParallel first(make_network(0), group, options);
    const DistributedDataParallel second(make_network(1), group, options);
    torch::nn::Sequential first_alone = make_network(0);
    torch::nn::Sequential second_alone = make_network(1);
    for (int step = 0; step < 3; ++step) {
      loss(first, second, rank).backward();
      ((loss(first_alone, second_alone, 0) + loss(first_alone, second_alone, 1)) / 2).backward();
      expect_close(gradients_of(first.module()), gradients_of(*first_alone));
      expect_close(gradients_of(second.module()), gradients_of(*second_alone));
    }
  }));
}

TEST_CASE("Ranks that train different models of one group at once all get an error",
          "[replica_errors]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel first(make_network(0), group);
    const DistributedDataParallel second(make_network(1), group);
    (loss_of(first(batch_of(rank))) + loss_of(second(batch_of(rank)))).backward();
    expect_error<UsageError>(
        [&] { loss_of((rank == 0 ? first : second)(batch_of(rank))).backward(); },
        {"different models"});
  }));
}

struct WithBuffer : torch::nn::Module {
  explicit WithBuffer(const at::Tensor& values) : buffer(register_buffer("buffer", values)) {}
  at::Tensor forward(const at::Tensor& x) const { return x * weight; }

  at::Tensor buffer;
  at::Tensor weight = register_parameter("weight", torch::ones({4}));
};

TEST_CASE("Expanded, conjugated and inference buffers become rank 0's too", "[data_parallel]") {
  using Make = std::function<at::Tensor(int rank)>;
  const auto row = [](int rank) { return seeded({1, 4}, rank); };
  const Make make = GENERATE_COPY(
      as<Make>(), [=](int rank) { return row(rank).expand({3, 4}); },
      [=](int rank) { return rank == 0 ? seeded({3, 4}, 9) : row(rank).expand({3, 4}); },
      [=](int rank) { return rank == 1 ? seeded({3, 4}, 9) : row(rank).expand({3, 4}); },
      [=](int rank) { return at::complex(row(rank), row(rank + 2)).conj(); },
      [=](int rank) {
        const c10::InferenceMode inference;
        return row(rank);
      });
  CHECK_NOTHROW(on_ranks(2, [&](int rank, const Group& group) {
    const DistributedDataParallel ddp(std::make_shared<WithBuffer>(make(rank)), group);
    expect_close({ddp->buffer}, {make(0)}, 0);
    loss_of(ddp(batch_of(rank))).backward();
    ddp.join();
    expect_close({ddp->buffer}, {make(0)}, 0);
    expect(make(0).stride(0) != 0 || ddp->buffer.strides() == make(rank).strides(),
           "the buffer's layout has changed");
  }));
}

}  // namespace
}  // namespace tensorcall::test
