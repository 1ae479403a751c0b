#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include <ATen/core/Tensor.h>

#include "rl_cartpole/episode.h"
#include "rl_cartpole/policy.h"

namespace cartpole {

/// One observer's episode, with an entry for each step.
struct Trajectory {
  std::vector<at::Tensor> states;
  std::vector<std::int64_t> actions;
  std::vector<double> rewards;
  bool truncated = false;  ///< It ended because time ran out.
  /// What the actions were drawn from, if that has a graph to learn through.
  std::vector<at::Tensor> logits = {};
};

/// What the agent keeps for one observer.
struct Player {
  explicit Player(const std::mt19937& stream) : random(stream) {}

  /// Draws an action from the policy's logits for a state, and adds the step to the trajectory.
  std::int64_t act(const at::Tensor& state, const at::Tensor& logits);

  std::mt19937 random;
  Trajectory trajectory;
  bool playing = true;  ///< Its episode has not ended.
};

/// Each step's discounted return, trajectory after trajectory. No reward counts towards another
/// trajectory's returns.
///
/// A truncated trajectory counts as going on for another episode's length. The policy cannot see
/// the clock, so otherwise it would be blamed for the low returns of its last steps.
std::vector<double> discounted_returns(const std::vector<Trajectory>& trajectories, double gamma);

/// REINFORCE (Williams, 1992), with a moving average of the returns as its baseline.
class Reinforce {
 public:
  explicit Reinforce(double gamma) : gamma_(gamma) {}

  /// Improves the policy from all steps of an episode, in one backward pass. Unless the steps have
  /// their graphs, one forward pass over all of them comes first.
  Episode learn(Policy& policy, const std::vector<Trajectory>& trajectories);

 private:
  double gamma_;
  std::optional<double> baseline_;
};

}  // namespace cartpole
