// What the actors and the learner send each other. messages.py has the same structs, whose fields
// must keep these names and this order.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace impala {

/// The model that a run is about.
struct Task {
  std::string name;
  std::int64_t observations = 0;
  std::int64_t actions = 0;

  bool operator==(const Task&) const = default;
};

/// Tensors by name. network.h lists those of the network.
using Weights = std::map<std::string, at::Tensor>;

/// A stretch of play. Each tensor is float32, and its first two dimensions are [step, simulator].
struct Rollout {
  at::Tensor observations;
  at::Tensor actions;
  at::Tensor log_probs;  ///< Of the actions, under the weights that the actor had.
  at::Tensor rewards;
  at::Tensor next_observations;  ///< What the action led to, also if the episode ended there.
  at::Tensor fell;               ///< 1 where the robot fell, so that no reward can follow.
  at::Tensor ended;              ///< 1 where it fell or ran out of time.
  std::vector<double> scores;    ///< The total reward of each episode that ended.
};

}  // namespace impala
