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
};

/// Draws an action from the policy. Records no graph.
std::int64_t sample_action(Policy& policy, const at::Tensor& state, std::mt19937& random);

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

  /// Improves the policy from all steps of an episode, in one forward and one backward pass.
  Episode learn(Policy& policy, const std::vector<Trajectory>& trajectories);

 private:
  double gamma_;
  std::optional<double> baseline_;
};

}  // namespace cartpole
