#include <filesystem>

#include <tensorcall/train/optim/worker_state.h>

#include "support/files.h"
#include "train/spread_weights.h"

namespace tensorcall::test {
namespace {

using torch::optim::AdamOptions;

void save_after_steps(const std::string& path, const auto& options) {
  const TensorRefs weights = weights_on({0, 1, 2});
  DistributedOptimizer optimizer(weights, options);
  take_steps(optimizer, weights, 3);
  optimizer.save(path);
}

/// Checks that loading fails with this text, and that the optimizer goes on as if never asked.
void check_refused(const std::string& path, const TensorRefs& weights,
                   DistributedOptimizer& optimizer, const std::string& text) {
  const Tensors before = values_of(weights);
  const int64_t steps = optimizer.steps();
  CHECK_FAILS(optimizer.load(path), CheckpointError, path, text);
  CHECK(all_equal(values_of(weights), before));
  CHECK(optimizer.steps() == steps);
}

TEST_CASE("Every optimizer resumes to the weights of an uninterrupted process", "[checkpoint]") {
  shared_cluster(3, serve_weights);
  const ScratchFolder folder;
  for_each_optimizer([&]<class O>(std::type_identity<O>, const auto& options) {
    const Tensors expected = local_weights();
    O local(expected, options);
    take_steps(local, expected, 8);

    save_after_steps(folder / "run", options);
    const TensorRefs weights = weights_on({2, 0, 1});
    DistributedOptimizer optimizer(weights, options);
    take_steps(optimizer, weights, 1);
    optimizer.load(folder / "run");
    take_steps(optimizer, weights, 5);
    CHECK(all_close(values_of(weights), expected));
    CHECK(optimizer.steps() == 8);
  });
  CHECK(folder.entries() == 1);
}

TEST_CASE("A schedule, a set rate and buffers resume too, on other owners", "[checkpoint]") {
  shared_cluster(3, serve_weights);
  const ScratchFolder folder;
  const bool scheduled = GENERATE(true, false);
  const Schedule schedule = cosine_decay(0.1, 10, 2);

  const Tensors expected = local_weights();
  torch::optim::Adam local(expected);
  take_steps(local, expected, 8, [&](int step) {
    local.param_groups()[0].options().set_lr(scheduled ? schedule(step) : 0.07);
    torch::nn::utils::clip_grad_norm_(expected, 1);
  });

  const auto run = [&](const std::vector<int>& owners, const at::Tensor& buffer, bool resumes) {
    const TensorRefs weights = weights_on(owners);
    DistributedOptimizer optimizer({weights[0], weights[1], weights[2], make_rref(buffer)},
                                   AdamOptions());
    optimizer.set_max_gradient_norm(1);
    if (scheduled) {
      optimizer.set_schedule(schedule);
    }
    if (resumes) {
      optimizer.load(folder / "run");
    } else if (!scheduled) {
      optimizer.set_learning_rate(0.07);
    }
    take_steps(optimizer, weights, 4);
    optimizer.save(folder / "run");
    return values_of(weights);
  };
  const at::Tensor saved = torch::arange(6).view({2, 3}).t();
  const at::Tensor restored = torch::zeros({3, 2}, torch::kLong);
  run({0, 1, 2}, saved, false);
  CHECK(all_close(run({1, 1, 1}, restored, true), expected));
  CHECK(restored.equal(saved));
}

TEST_CASE("A checkpoint of format version 1 loads", "[checkpoint]") {
  shared_cluster(3, serve_weights);
  const Tensors expected = local_weights();
  torch::optim::Adam local(expected, 0.05);
  take_steps(local, expected, 8);

  const TensorRefs weights = weights_on({0, 1, 2});
  DistributedOptimizer optimizer(weights, AdamOptions());
  optimizer.load(DATA_FOLDER "/version1.checkpoint");
  CHECK(optimizer.steps() == 3);
  take_steps(optimizer, weights, 5);
  CHECK(all_close(values_of(weights), expected));
}

TEST_CASE("A checkpoint that is cut off or changed anywhere is refused", "[checkpoint]") {
  shared_cluster(3, serve_weights);
  const ScratchFolder folder;
  const std::string path = folder / "run";
  const std::string good = read_file(DATA_FOLDER "/version1.checkpoint");
  const TensorRefs weights = weights_on({0, 1, 2});
  DistributedOptimizer optimizer(weights, AdamOptions());

  for (size_t at = 0; at < good.size(); ++at) {
    write_file(path, good.substr(0, at));
    CHECK_FAILS(optimizer.load(path), CheckpointError, "cut off");
    std::string changed = good;
    changed[at] ^= 0x10;
    write_file(path, changed);
    CHECK_FAILS(optimizer.load(path), CheckpointError, at >= 20 ? "damaged" : path);
  }
  CHECK(all_equal(values_of(weights), local_weights()));

  write_file(path, good + "\n");
  check_refused(path, weights, optimizer, "damaged");
  write_file(path, std::string(good).replace(8, 1, "\x02"));
  check_refused(path, weights, optimizer, "format version 2");
  write_file(path, "some notes");
  check_refused(path, weights, optimizer, "not a tensorcall checkpoint");
  check_refused(folder / "absent", weights, optimizer, "No such file");
  check_refused(folder / ".", weights, optimizer, "folder");
}

TEST_CASE("A checkpoint that does not fit one owner changes no weight on any", "[checkpoint]") {
  shared_cluster(3, serve_weights);
  const ScratchFolder folder;
  const std::string path = folder / "run";
  save_after_steps(path, AdamOptions(0.05));
  const auto check = [&](const TensorRefs& weights, const auto& options, const std::string& text) {
    DistributedOptimizer optimizer(weights, options);
    check_refused(path, weights, optimizer, text);
  };

  TensorRefs weights = weights_on({0, 1, 2});
  check(weights, torch::optim::AdamWOptions(), "saved with torch::optim::AdamOptions");
  check(weights, AdamOptions().amsgrad(true), "lacks max_exp_avg_sq");
  check(weights_on({0, 1}), AdamOptions(), "it has 3 parameters, and this optimizer has 2");
  weights[2] = remote<&first_weight>(2, 2, 4);
  check(weights, AdamOptions(),
        "on worker2, parameter 2 is Double[3] in the checkpoint, and Double[4] in the model");
  weights[2] = make_rref(torch::zeros({3}));
  check(weights, AdamOptions(), "Float[3] in the model");

  save_after_steps(path, SignOptions(0.1));
  check(weights_on({1, 1, 2}), SignOptions(0.1), "the same parameters share an owner");
}

struct ForgetfulOptions {};

/// Keeps state from its first step on, and has no `save`.
struct Forgetful : torch::optim::Optimizer {
  Forgetful(Tensors weights, ForgetfulOptions /*options*/)
      : Optimizer(std::move(weights), std::make_unique<AdamOptions>()) {}

  at::Tensor step(LossClosure /*closure*/) override {
    state_[this] = std::make_unique<torch::optim::AdamParamState>();
    return {};
  }
};

TEST_CASE("A weight whose memory is replaced in the middle of a load is loaded all the same",
          "[checkpoint]") {
  shared_cluster(3, serve_weights);
  const at::Tensor weight = torch::ones({2}).requires_grad_();
  const auto recipe = detail::recipe_for<torch::optim::SGD>(
      torch::optim::SGDOptions(1), detail::user_state_format(false, false));
  using Shard = detail::OptimizerShard;
  detail::PendingLoad load({make_rref(std::make_shared<Shard>(
      std::vector<Shard::GroupRecipe>{{{{0, make_rref(weight)}}, recipe}}))});
  load.receive({{"saved", torch::ones({2})}});
  load.prepare({.parameters = {{.tensor = "saved"}}});
  weight.set_data(torch::zeros({2}));
  load.commit();
  CHECK(weight.equal(torch::ones({2})));
}

TEST_CASE("State that an optimizer cannot save is an error, not a loss", "[checkpoint]") {
  const ProcessCluster cluster(
      1, [](Setup& worker) { worker.registry.add<&first_weight>().add_optimizer<Forgetful>(); });
  const ScratchFolder folder;
  const TensorRefs weights = weights_on({0, 0, 0});
  DistributedOptimizer optimizer(weights, ForgetfulOptions());
  optimizer.save(folder / "run");
  take_steps(optimizer, weights, 1);
  CHECK_FAILS(optimizer.save(folder / "run"), CheckpointError, "does not override save()");
  optimizer.load(folder / "run");
  CHECK(optimizer.steps() == 0);
}

TEST_CASE("A save that fails half-way leaves the last checkpoint whole", "[checkpoint]") {
  shared_cluster(3, serve_weights);
  const ScratchFolder folder;
  const std::string path = folder / "run";
  save_after_steps(path, AdamOptions(0.05));
  const std::string earlier = read_file(path);
  const DistributedOptimizer optimizer(weights_on({0, 1, 2}), AdamOptions());

  const auto error = error_of<CheckpointError>([&] {
    const FileSizeLimit full_disk(100);
    optimizer.save(path);
  });
  CHECK_THAT(error, (Mentions{path, "too large"}));
  CHECK(read_file(path) == earlier);
  CHECK(folder.entries() == 1);
  CHECK_FAILS(optimizer.save(folder / "absent/run"), CheckpointError, "No such file");

  std::filesystem::create_symlink("run", folder / "latest");
  optimizer.save(folder / "latest");
  CHECK(std::filesystem::is_symlink(folder / "latest"));
  CHECK(read_file(path) != earlier);
}

}  // namespace
}  // namespace tensorcall::test
