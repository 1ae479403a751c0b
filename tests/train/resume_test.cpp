// What a checkpoint keeps besides weights and optimizer state, and how it finds its place again.

#include <cmath>
#include <fstream>

#include "support/files.h"
#include "support/sanitized.h"
#include "train/layers.h"

namespace tensorcall::test {
namespace {

using torch::optim::AdamOptions;

void train(const Pipeline& model, DistributedOptimizer& optimizer, int steps) {
  for (int step = 0; step < steps; ++step) {
    const autograd::Context context;
    context.backward({(model(torch::randn({8, 4})) - 1).square().mean()});
    optimizer.step(context);
  }
}

void take_linear_step(DistributedOptimizer& optimizer, const TensorRefs& weights) {
  const autograd::Context context;
  at::Tensor loss = torch::zeros({});
  for (const at::Tensor& weight : fetch(weights)) {
    loss = loss + weight.square().sum();
  }
  context.backward({loss});
  optimizer.step(context);
}

TEST_CASE("One seed gives the same weights on every run, and each worker its own", "[seed]") {
  shared_cluster(3, serve_layers);
  const auto weights_from = [](uint64_t seed) {
    tensorcall::manual_seed(seed);
    return Tensors{torch::rand({3}), blocks(1, 0, 1).state_dict().front().value(),
                   blocks(2, 0, 1).state_dict().front().value()};
  };
  const Tensors first = weights_from(7);
  CHECK(all_equal(weights_from(7), first));
  CHECK_FALSE(first[1].equal(first[2]));
  CHECK_FALSE(weights_from(8)[1].equal(first[1]));
  torch::manual_seed(7);
  CHECK(torch::rand({3}).equal(first[0]));
}

TEST_CASE("A module's checkpoint has its batch-norm statistics", "[checkpoint]") {
  shared_cluster(3, serve_layers);
  const ScratchFile file;
  const auto trained = blocks(1, 0, 2);
  DistributedOptimizer optimizer(trained.parameters(), AdamOptions(0.01));
  train(Pipeline({trained}, 1), optimizer, 3);
  optimizer.save(file.path());

  const auto fresh = blocks(GENERATE(0, 2), 0, 2);
  DistributedOptimizer(fresh.parameters(), AdamOptions()).load(file.path());
  trained.eval();
  fresh.eval();
  const at::Tensor x = torch::randn({5, 4});
  CHECK(fresh(x).equal(trained(x)));

  const StateDict in_file = read_safetensors(file.path());
  for (const auto& item : trained.state_dict()) {
    CHECK(in_file["model." + item.key()].equal(item.value()));
  }
  CHECK(in_file["optimizer.step.model.line0.weight"].item<int>() == 3);
  CHECK(in_file["model.norm1.num_batches_tracked"].item<int>() == 3);
}

TEST_CASE("A run with dropout resumes bit for bit, also from a save in the background",
          "[checkpoint]") {
  shared_cluster(3, serve_layers);
  const ScratchFile file;
  // The second stage has a buffer and draws numbers, and its worker owns no parameter.
  const auto make_model = [](int first, int second) {
    return Pipeline({blocks(first, 0, 2), RemoteModule<Noise>(second)}, 1);
  };
  const Pipeline model = make_model(1, 2);
  DistributedOptimizer optimizer(model.parameters(), AdamOptions(0.01));
  train(model, optimizer, 2);
  Future<void> saved;
  if (GENERATE(false, true)) {
    saved = optimizer.save_async(file.path());
  } else {
    optimizer.save(file.path());
  }
  train(model, optimizer, 3);
  if (saved.valid()) {
    saved.get();
  }

  const Pipeline resumed = make_model(2, 1);
  DistributedOptimizer again(resumed.parameters(), AdamOptions(0.01));
  again.load(file.path());
  train(resumed, again, 3);
  CHECK(all_equal(resumed.state_dict().values(), model.state_dict().values()));
}

TEST_CASE("A run resumes on another number of stages", "[checkpoint]") {
  shared_cluster(3, serve_layers);
  const ScratchFile file;
  const Pipeline model({blocks(1, 0, 2), blocks(2, 2, 3)}, 1);
  DistributedOptimizer optimizer(model.parameters(), AdamOptions(0.01));
  train(model, optimizer, 2);
  optimizer.save(file.path());
  take_linear_step(optimizer, model.parameters());

  // In the last of these each stage numbers its layers from 0.
  for (const Pipeline& other : {Pipeline({blocks(2, 0, 3)}, 1),
                                Pipeline({blocks(0, 0, 1), blocks(1, 1, 2), blocks(2, 2, 3)}, 1),
                                Pipeline({blocks(1, 0, 1), blocks(2, 0, 2)}, 1)}) {
    DistributedOptimizer again(other.parameters(), AdamOptions(0.01));
    again.load(file.path());
    take_linear_step(again, other.parameters());
    CHECK(all_equal(values_of(other.parameters()), values_of(model.parameters())));
    CHECK(all_equal(values_of(other.buffers()), values_of(model.buffers())));
  }
}

TEST_CASE("Modules that are swapped, or lack a buffer, refuse a checkpoint", "[checkpoint]") {
  shared_cluster(3, serve_layers);
  const ScratchFile file;
  const auto optimizer_of = [](const std::vector<Pipeline::Stage>& stages) {
    return DistributedOptimizer(Pipeline(stages, 1).parameters(), AdamOptions());
  };
  optimizer_of({blocks(1, 0, 1), blocks(2, 1, 2)}).save(file.path());
  const auto front = blocks(1, 0, 1);
  const Tensors before = front.state_dict().values();
  CHECK_FAILS(
      optimizer_of({blocks(2, 1, 2), front}).load(file.path()), CheckpointError,
      R"(parameter 0 is "line0.weight" in the checkpoint, and "line1.weight" in the model)");
  CHECK_FAILS(optimizer_of({front, blocks(2, 1, 2), RemoteModule<Noise>(2)}).load(file.path()),
              CheckpointError, "6 buffers", R"(missing: "sum")");
  CHECK_FAILS(optimizer_of({front}).load(file.path()), CheckpointError, R"(extra: "line1.weight")");
  CHECK(all_equal(front.state_dict().values(), before));

  const RemoteModule<OtherBlocks> other(2, 0, 1);
  optimizer_of({front, other}).save(file.path());
  CHECK_FAILS(optimizer_of({other, front}).load(file.path()), CheckpointError,
              "::Blocks in the checkpoint", "::OtherBlocks in the model");
}

TEST_CASE("Tied weights are stored once, and may be loaded apart", "[checkpoint]") {
  shared_cluster(3, serve_layers);
  const ScratchFile file;
  const TensorRefs one = weights_on({1});
  DistributedOptimizer tied({one[0], one[0]}, AdamOptions(0.1));
  take_linear_step(tied, one);
  tied.save(file.path());
  CHECK(SafetensorsReader(file.path()).find("parameter.1") == nullptr);

  const TensorRefs two = weights_on({2, 2});
  DistributedOptimizer apart(two, AdamOptions(0.1));
  apart.load(file.path());
  take_linear_step(tied, one);
  take_linear_step(apart, two);
  CHECK(all_equal(values_of(two), values_of({one[0], one[0]})));
  apart.save(file.path());
  tied.load(file.path());

  take_linear_step(apart, {two[0]});
  apart.save(file.path());
  CHECK_FAILS(tied.load(file.path()), CheckpointError, "are one tensor in the model");
}

TEST_CASE("A checkpoint gives the user's values back", "[checkpoint]") {
  shared_cluster(3, serve_layers);
  const ScratchFile file;
  DistributedOptimizer optimizer(weights_on({1}), AdamOptions());
  c10::Dict<std::string, double> best;
  best.insert("loss", -std::numeric_limits<double>::infinity());
  const CheckpointValues values{{"batch", int64_t{1} << 60U},
                                {"rate", 1.0},
                                {"done", false},
                                {"file", "part-\xff"},
                                {"order", std::vector<int64_t>{2, 0, 1}},
                                {"best", best},
                                {"pair", std::tuple(c10::IValue(), std::string("é"))}};
  CheckpointValues all = values;
  all["tensors"] = Tensors{torch::arange(3), torch::eye(2)};
  optimizer.save(file.path(), all);

  const CheckpointValues loaded = optimizer.load(file.path());
  for (const auto& [key, value] : values) {
    CAPTURE(key);
    CHECK((loaded.at(key) == value && *loaded.at(key).type() == *value.type()));
  }
  CHECK(all_equal(loaded.at("tensors").toTensorVector(), all["tensors"].toTensorVector()));
  CHECK_FAILS(optimizer.save(file.path(), {{"where", c10::Device("cpu")}}), CheckpointError,
              "value.where", "cannot hold");
}

TEST_CASE("A checkpoint holds every dtype that can be sent", "[checkpoint]") {
  shared_cluster(3, serve_layers);
  const ScratchFile file;
  Tensors saved;
  TensorRefs from;
  TensorRefs into;
  for (int number = 0; number < static_cast<int>(at::ScalarType::Undefined); ++number) {
    if (const auto dtype = static_cast<at::ScalarType>(number); !c10::isQIntType(dtype)) {
      const auto width = static_cast<int64_t>(at::elementSize(dtype));
      saved.push_back(at::randint(1, dtype == at::kBool ? 2 : 256, {3, width}, at::kByte));
      from.push_back(remote<&as_dtype>(1, saved.back(), dtype));
      into.push_back(remote<&as_dtype>(2, torch::zeros_like(saved.back()), dtype));
    }
  }
  DistributedOptimizer(from, AdamOptions()).save(file.path());
  DistributedOptimizer(into, AdamOptions()).load(file.path());
  for (size_t i = 0; i < saved.size(); ++i) {
    CHECK(into[i].to_here().view(at::kByte).equal(saved[i]));
  }
}

TEST_CASE("Sparse and expanded buffers are restored", "[checkpoint]") {
  shared_cluster(3, serve_layers);
  const ScratchFile file;
  const auto with_buffers = [](double value) {
    const auto module = std::make_shared<Blocks>(0, 1);
    module->register_buffer("sparse", (torch::eye(3) * value).to_sparse());
    module->register_buffer("expanded", torch::full({1}, value).expand({4}));
    return RemoteModule<Blocks>(make_rref(module));
  };
  const auto saved = with_buffers(2);
  const auto fresh = with_buffers(0);
  DistributedOptimizer(saved.parameters(), AdamOptions()).save(file.path());
  DistributedOptimizer(fresh.parameters(), AdamOptions()).load(file.path());
  CHECK(all_equal(fresh.state_dict().values(), saved.state_dict().values()));
  CHECK(fresh.buffers().at(0).to_here().is_sparse());
}

TEST_CASE("A save in the background reports its failure, and a load waits for one",
          "[checkpoint]") {
  shared_cluster(3, serve_layers);
  const ScratchFolder folder;
  DistributedOptimizer optimizer({remote<&zeros>(1, 100'000)}, AdamOptions());
  static_cast<void>(optimizer.save_async(folder / "run", {{"number", 1}}));
  static_cast<void>(optimizer.save_async(folder / "run", {{"number", 2}}));
  CHECK(optimizer.load(folder / "run").at("number").toInt() == 2);

  CHECK_FAILS(optimizer.save_async(folder / "absent/run"), CheckpointError, "No such file");
  const auto error = error_of<CheckpointError>([&] {
    const FileSizeLimit full_disk(100'000);
    optimizer.save_async(folder / "run", {{"number", 3}}).get();
  });
  CHECK_THAT(error, (Mentions{folder / "run", "too large"}));
  CHECK(optimizer.load(folder / "run").at("number").toInt() == 2);
  CHECK(folder.entries() == 1);
}

/// How far this process's resident memory rises while `work` runs, in MiB.
int64_t peak_growth(const std::function<void()>& work) {
  const auto peak = [] {
    const std::string status = read_file("/proc/self/status");
    return std::stoll(status.substr(status.find("VmHWM:") + 6)) / 1024;
  };
  std::ofstream("/proc/self/clear_refs") << "5";
  const int64_t before = peak();
  work();
  return peak() - before;
}

TEST_CASE("Saving and loading need little memory on the caller, whoever owns the weights",
          "[checkpoint]") {
  if (kSanitized) {
    SKIP("a sanitizer keeps freed memory");
  }
  shared_cluster(3, serve_layers);
  const ScratchFile file;
  const int owner = GENERATE(0, 1);
  TensorRefs weights;
  for (int64_t mebibytes = 8; mebibytes <= 32; mebibytes += 2) {  // These make 260 MiB.
    weights.push_back(remote<&zeros>(owner, mebibytes << 18U));
  }
  DistributedOptimizer optimizer(weights, AdamOptions());
  const int64_t saving = peak_growth([&] { optimizer.save(file.path()); });
  const int64_t loading = peak_growth([&] { optimizer.load(file.path()); });
  CAPTURE(owner);
  CHECK(saving < 128);
  CHECK(loading < 128);
}

}  // namespace
}  // namespace tensorcall::test
