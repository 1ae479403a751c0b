#include "impala/ppo.h"

#include <stdexcept>

#include <ATen/ATen.h>
#include <torch/optim/adam.h>

#include "impala/network.h"
#include "impala/tensor_file.h"

namespace impala {
namespace {

// At 0.99 a hopper is slow to give up diving forwards, and at 0.997 it settles for standing still.
constexpr double kDiscount = 0.995;
constexpr double kTraceDecay = 0.95;
constexpr double kClip = 0.2;
// This brings the values to a few units, which a newly drawn network soon reaches.
constexpr double kRewardScale = 0.02;
constexpr double kLearningRate = 0.0007;
constexpr int kEpochs = 8;
constexpr int kMinibatches = 8;

using AdamState = torch::optim::AdamParamState;

AdamState& state_of(torch::optim::Adam& optimizer, const at::Tensor& parameter) {
  return static_cast<AdamState&>(*optimizer.state().at(parameter.unsafeGetTensorImpl()));
}

Weights copy_to_cpu(Weights tensors) {
  for (auto& [name, tensor] : tensors) {
    tensor = tensor.detach().to(at::kCPU, tensor.scalar_type(), false, /*copy=*/true);
  }
  return tensors;
}

/// What an update learns from, with a row for each step.
struct Lessons {
  at::Tensor inputs;
  at::Tensor actions;
  at::Tensor log_probs;  ///< The actor's, so that the clipping also bounds what the lag adds.
  at::Tensor advantages;
  at::Tensor value_targets;
};

Lessons prepare(Weights& weights, const std::vector<Rollout>& rollouts, c10::Device device) {
  const at::NoGradGuard no_graph;
  const auto joined = [&](at::Tensor Rollout::* field) {
    std::vector<at::Tensor> parts;
    parts.reserve(rollouts.size());
    for (const Rollout& rollout : rollouts) {
      parts.push_back(rollout.*field);
    }
    return at::cat(parts, 1).to(device);
  };
  const at::Tensor observations = joined(&Rollout::observations);
  update_statistics(weights, observations.flatten(0, 1));
  const at::Tensor inputs = normalised(weights, observations);
  const at::Tensor actions = joined(&Rollout::actions);
  const at::Tensor played = joined(&Rollout::log_probs);

  // An action counts for less if the learner would now choose it less often than the actor did.
  const at::Tensor current = log_probs(weights, action_means(weights, inputs), actions);
  const at::Tensor importance = (current - played).clamp_max(0).exp();

  // The robot cannot see the clock, so an episode that runs out of time keeps its later value.
  const at::Tensor expected = values(weights, inputs);
  const at::Tensor later =
      values(weights, normalised(weights, joined(&Rollout::next_observations)));
  const at::Tensor errors = kRewardScale * joined(&Rollout::rewards) +
                            kDiscount * (1 - joined(&Rollout::fell)) * later - expected;
  const at::Tensor advantages =
      vtrace_advantages(errors, importance, joined(&Rollout::ended), kDiscount * kTraceDecay);
  const at::Tensor standardised = (advantages - advantages.mean()) / (advantages.std() + 1e-8);
  return {.inputs = inputs.flatten(0, 1),
          .actions = actions.flatten(0, 1),
          .log_probs = played.flatten(),
          .advantages = standardised.flatten(),
          .value_targets = (expected + importance * advantages).flatten()};
}

}  // namespace

at::Tensor vtrace_advantages(const at::Tensor& errors, const at::Tensor& importance,
                             const at::Tensor& ended, double decay) {
  const at::Tensor carried = decay * (1 - ended);
  at::Tensor advantages = errors.clone();
  for (std::int64_t step = errors.size(0) - 2; step >= 0; --step) {
    advantages[step] += carried[step] * importance[step + 1] * advantages[step + 1];
  }
  return advantages;
}

at::Tensor clipped_gains(const at::Tensor& ratios, const at::Tensor& advantages) {
  return at::minimum(ratios * advantages, ratios.clamp(1 - kClip, 1 + kClip) * advantages);
}

Trainer::Trainer(const Task& task, c10::Device device)
    : device_(device), weights_(initial_weights(task)) {
  std::vector<at::Tensor> parameters;
  for (auto& [name, tensor] : weights_) {
    tensor = tensor.to(device);
    if (!name.starts_with("input.")) {
      parameters.push_back(tensor.requires_grad_());
    }
  }
  optimizer_ = std::make_unique<torch::optim::Adam>(parameters, kLearningRate);
  // Adam would make its state at the first step, which is too late for `restore`.
  for (const at::Tensor& parameter : parameters) {
    auto state = std::make_unique<AdamState>();
    state->exp_avg(at::zeros_like(parameter)).exp_avg_sq(at::zeros_like(parameter));
    optimizer_->state()[parameter.unsafeGetTensorImpl()] = std::move(state);
  }
}

Trainer::~Trainer() = default;

void Trainer::update(const std::vector<Rollout>& rollouts) {
  const Lessons lessons = prepare(weights_, rollouts, device_);
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    const at::Tensor order = at::randperm(lessons.inputs.size(0), at::kLong).to(device_);
    for (const at::Tensor& rows : order.chunk(kMinibatches)) {
      const auto chosen = [&](const at::Tensor& all) { return all.index_select(0, rows); };
      const at::Tensor inputs = chosen(lessons.inputs);
      const at::Tensor now =
          log_probs(weights_, action_means(weights_, inputs), chosen(lessons.actions));
      const at::Tensor gains =
          clipped_gains((now - chosen(lessons.log_probs)).exp(), chosen(lessons.advantages));
      const at::Tensor misses = values(weights_, inputs) - chosen(lessons.value_targets);

      optimizer_->zero_grad();
      (misses.square() - gains).mean().backward();
      optimizer_->step();
    }
  }
}

Weights Trainer::weights() const {
  return copy_to_cpu(weights_);
}

Weights Trainer::live_state() const {
  Weights all = weights_;
  for (const auto& [name, tensor] : weights_) {
    if (tensor.requires_grad()) {
      const AdamState& adam = state_of(*optimizer_, tensor);
      all["adam.exp_avg." + name] = adam.exp_avg();
      all["adam.exp_avg_sq." + name] = adam.exp_avg_sq();
      all["adam.step." + name] = at::scalar_tensor(adam.step());
    }
  }
  return all;
}

Weights Trainer::state() const {
  return copy_to_cpu(live_state());
}

void Trainer::restore(const Weights& saved) {
  const at::NoGradGuard no_graph;
  for (const auto& [name, tensor] : live_state()) {
    const at::Tensor& found = tensor_named(saved, name);
    if (found.sizes() != tensor.sizes()) {
      throw std::runtime_error(c10::str("it is for another model: ", name, " has the shape ",
                                        found.sizes(), ", not ", tensor.sizes()));
    }
    tensor.copy_(found);
  }
  for (const auto& [name, tensor] : weights_) {
    if (tensor.requires_grad()) {  // libtorch keeps a step as a number, which no copy reaches.
      state_of(*optimizer_, tensor).step(saved.at("adam.step." + name).item<std::int64_t>());
    }
  }
}

}  // namespace impala
