// The stored formats, and the state of optimizers that libtorch lacks.

#include <sstream>

#include <torch/csrc/jit/serialization/import.h>

#include <tensorcall/train/checkpoint/archive.h>

#include "support/files.h"
#include "train/layers.h"

namespace tensorcall::test {
namespace {

using torch::optim::AdamOptions;

enum class Keeps : uint8_t { OnlyOptions, Counter, Tensor, SavesAll, CannotLoad };

template <Keeps kKeeps>
struct KeeperOptions {
  float rate;
  double unused;
};

/// Has members of its own, and no `save`.
template <Keeps kKeeps>
struct Keeper : torch::optim::Optimizer {
  Keeper(Tensors weights, KeeperOptions<kKeeps> given)
      : Optimizer(std::move(weights), std::make_unique<AdamOptions>()), options(given) {}

  at::Tensor step(LossClosure /*closure*/) override {
    counter += kKeeps == Keeps::Counter ? 1 : 0;
    if (sum.defined()) {
      sum.add_(1);
    }
    return {};
  }

  KeeperOptions<kKeeps> options;
  int counter = 0;
  at::Tensor sum = kKeeps == Keeps::Tensor ? torch::zeros({}) : at::Tensor();
};

struct CannotLoad : Keeper<Keeps::CannotLoad> {
  using Keeper::Keeper;
  void save(torch::serialize::OutputArchive& /*out*/) const override {}
};

/// Inherits a `save` that writes nested archives, lists and tensors.
struct OwnAdam : torch::optim::Adam {
  OwnAdam(Tensors weights, KeeperOptions<Keeps::SavesAll> options)
      : Adam(std::move(weights), AdamOptions(options.rate)) {}
};

void serve_keepers(Setup& worker) {
  serve_layers(worker);
  worker.registry.add_optimizer<Keeper<Keeps::OnlyOptions>>()
      .add_optimizer<Keeper<Keeps::Counter>>()
      .add_optimizer<Keeper<Keeps::Tensor>>()
      .add_optimizer<CannotLoad>()
      .add_optimizer<OwnAdam>();
}

template <Keeps kKeeps>
void step_and_save(const std::string& path) {
  const TensorRefs weights = weights_on({1, 1, 1});
  DistributedOptimizer optimizer(weights, KeeperOptions<kKeeps>{0.125, 0});
  take_steps(optimizer, weights, 3);
  optimizer.save(path);
}

/// Loads a file that was saved after three steps, and takes five more.
template <class Local>
void check_resumes(const std::string& path, const std::vector<int>& owners, const auto& options,
                   const auto& local_options) {
  const Tensors expected = local_weights();
  Local local(expected, local_options);
  take_steps(local, expected, 8);
  const TensorRefs weights = weights_on(owners);
  DistributedOptimizer optimizer(weights, options);
  optimizer.load(path);
  take_steps(optimizer, weights, 5);
  CHECK(all_close(values_of(weights), expected));
  CHECK(optimizer.steps() == 8);
}

TEST_CASE("State in an optimizer's own members is saved, or else saving is an error",
          "[checkpoint]") {
  shared_cluster(3, serve_keepers);
  const ScratchFile file;
  CHECK_NOTHROW(step_and_save<Keeps::OnlyOptions>(file.path()));
  CHECK_FAILS(step_and_save<Keeps::Counter>(file.path()), CheckpointError, "Keeper<",
              "its own members");
  CHECK_FAILS(step_and_save<Keeps::Tensor>(file.path()), CheckpointError, "its own members");
  CHECK_FAILS(step_and_save<Keeps::CannotLoad>(file.path()), CheckpointError, "but not load()");
  step_and_save<Keeps::SavesAll>(file.path());
  check_resumes<torch::optim::Adam>(file.path(), {2, 2, 2},
                                    KeeperOptions<Keeps::SavesAll>{0.125, 0}, 0.125);
}

TEST_CASE("The code in an optimizer's archive is never run", "[checkpoint]") {
  torch::jit::Module module("__torch__.Noisy");
  module.register_attribute("steps", c10::IntType::get(), 3);
  module.define(R"(
    def __getstate__(self) -> Dict[str, int]:
        return {"steps": self.steps}

    def __setstate__(self, state: Dict[str, int]) -> None:
        self.steps = state["steps"]
        assert self.steps == 0, "the code ran"
  )");
  std::stringstream bytes;
  module.save(bytes);
  CHECK_FAILS(torch::jit::load(bytes), std::exception, "the code ran");

  const auto items = detail::archive_items(detail::archive_to_value(bytes.str()));
  CHECK(items->at("steps").toInt() == 3);
  items->insert("a\"] = int\n  def f(self)", 1);
  CHECK_FAILS(detail::value_to_archive(detail::make_archive_value(*items)), std::runtime_error,
              "are not allowed");
}

TEST_CASE("The stored checkpoints of each format version load whole", "[checkpoint]") {
  shared_cluster(3, serve_keepers);
  check_resumes<SignDescent>(DATA_FOLDER "/version1-archive.checkpoint", {0, 1, 2},
                             SignOptions(0.1), SignOptions(0.1));
  check_resumes<SignDescent>(DATA_FOLDER "/version2-archive.checkpoint", {0, 1, 2},
                             SignOptions(0.1), SignOptions(0.1));

  const auto net = blocks(1, 0, 1);
  DistributedOptimizer optimizer(net.parameters(), AdamOptions());
  const CheckpointValues values = optimizer.load(DATA_FOLDER "/version2.checkpoint");
  CHECK(values.at("batch").toInt() == 3);
  const autograd::Context context;
  context.backward({(net(torch::randn({8, 4})) - 1).square().mean()});
  optimizer.step(context);
  CHECK(net.state_dict()["norm0.weight"].allclose(values.at("next weight").toTensor()));
  CHECK(net.state_dict()["norm0.running_var"].allclose(values.at("next variance").toTensor()));
}

TEST_CASE("A checkpoint of format version 2 that is cut off or changed anywhere is refused",
          "[checkpoint]") {
  shared_cluster(3, serve_keepers);
  const ScratchFile file;
  const TensorRefs weights = weights_on({0, 1, 2});
  DistributedOptimizer optimizer(weights, AdamOptions());
  take_steps(optimizer, weights, 1);
  optimizer.save(file.path(), {{"order", torch::arange(3)}});
  const std::string good = read_file(file.path());
  take_steps(optimizer, weights, 1);
  const Tensors before = values_of(weights);
  const auto load = [&](const std::string& bytes) {
    std::filesystem::remove(file.path());
    write_file(file.path(), bytes);
    optimizer.load(file.path());
  };

  // The generators take most of the file. The stride is short where the other tensors lie.
  const size_t generators = good.size() - 16'000;
  for (size_t at = 0; at < good.size(); at += at < generators ? 23 : 211) {
    CAPTURE(at);
    CHECK_FAILS(load(good.substr(0, at)), CheckpointError, "cut off");
    std::string changed = good;
    changed[at] ^= 0x01;
    CHECK_FAILS(load(changed), CheckpointError, file.path());
  }
  const std::string version = R"("tensorcall.version":")";
  CHECK_FAILS(load(std::string(good).replace(good.find(version) + version.size(), 1, "3")),
              CheckpointError, "format version 3");
  write_safetensors(file.path(), {{"weight", torch::ones({})}});
  CHECK_FAILS(optimizer.load(file.path()), CheckpointError, "not a tensorcall checkpoint");
  CHECK(all_equal(values_of(weights), before));
  load(good);
  CHECK(optimizer.steps() == 1);
}

}  // namespace
}  // namespace tensorcall::test
