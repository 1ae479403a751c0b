// The network that values actions, and its error under double DQN.
#pragma once

#include <cstdint>
#include <vector>

#include <torch/torch.h>

#include "apex_dqn/carts.h"

namespace apex {

/// A dueling network (Wang et al., 2016): a state's value, plus each action's advantage.
class QNetwork : public torch::nn::Module {
 public:
  explicit QNetwork(c10::Device device) { to(device); }

  c10::Device device() const { return first_->weight.device(); }

  /// From [count, 4] observations to [count, 2] values.
  at::Tensor forward(const at::Tensor& states) {
    const at::Tensor parts = heads_(second_(first_(states).relu()).relu());
    const at::Tensor advantages = parts.narrow(1, 1, 2);
    // Values reach 1 / (1 - gamma), which is far for a small layer to go.
    return kValueScale * parts.narrow(1, 0, 1) + advantages - advantages.mean(1, /*keepdim=*/true);
  }

  GreedyPolicy greedy() {
    return [this](std::vector<Observation> states) {
      const torch::NoGradGuard no_graph;
      const at::Tensor rows = at::from_blob(states.data(), {std::ssize(states), 4});
      const at::Tensor best = forward(rows.to(device())).argmax(1).cpu();
      return std::vector(best.data_ptr<std::int64_t>(),
                         best.data_ptr<std::int64_t>() + best.numel());
    };
  }

  /// A copy of all weights, as one vector on the CPU.
  at::Tensor weights() const {
    const torch::NoGradGuard no_graph;
    return torch::nn::utils::parameters_to_vector(parameters()).cpu();
  }

  void load_weights(const at::Tensor& weights) {
    torch::nn::utils::vector_to_parameters(weights.to(device()), parameters());
  }

 private:
  static constexpr std::int64_t kWidth = 64;
  static constexpr double kValueScale = 10;

  torch::nn::Linear first_ = register_module("first", torch::nn::Linear(4, kWidth));
  torch::nn::Linear second_ = register_module("second", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Linear heads_ = register_module("heads", torch::nn::Linear(kWidth, 3));
};

/// Transitions as tensors, a row each.
struct Batch {
  Batch(const std::vector<Transition>& transitions, c10::Device device) {
    std::vector<float> numbers;
    for (const Transition& transition : transitions) {
      numbers.insert(numbers.end(), transition.state.begin(), transition.state.end());
      numbers.insert(numbers.end(), transition.later_state.begin(), transition.later_state.end());
      numbers.insert(numbers.end(), {static_cast<float>(transition.action), transition.reward,
                                     transition.discount});
    }
    const auto columns =
        at::tensor(numbers).to(device).view({-1, 11}).split_with_sizes({4, 4, 1, 1, 1}, 1);
    states = columns[0];
    later_states = columns[1];
    actions = columns[2].to(at::kLong);
    rewards = columns[3];
    discounts = columns[4];
  }

  at::Tensor states, later_states, actions, rewards, discounts;
};

/// How far each action's value is from its target. `online` chooses the later action, and `target`
/// values it (van Hasselt et al., 2016).
template <class Online>
at::Tensor td_errors(Online& online, QNetwork& target, const Batch& batch) {
  at::Tensor goals;
  {
    const torch::NoGradGuard no_graph;
    const at::Tensor best = online.forward(batch.later_states).argmax(1, /*keepdim=*/true);
    goals = batch.rewards + batch.discounts * target.forward(batch.later_states).gather(1, best);
  }
  return (online.forward(batch.states).gather(1, batch.actions) - goals).squeeze(1);
}

inline std::vector<float> to_vector(const at::Tensor& numbers) {
  const at::Tensor dense = numbers.detach().cpu().contiguous();
  return {dense.data_ptr<float>(), dense.data_ptr<float>() + dense.numel()};
}

}  // namespace apex
