#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "impala/messages.h"
#include "impala/simulator.h"

namespace impala {

/// An actor's simulators, which share each forward pass. Their episodes go on from one rollout to
/// the next.
class Player {
 public:
  static constexpr std::int64_t kSimulators = 4;
  static constexpr std::int64_t kStepsPerRollout = 64;

  /// All its random numbers come from libtorch's default generator.
  explicit Player(const Model& model);

  Rollout play(const Weights& weights);

 private:
  Task task_;
  std::mt19937 random_;
  std::vector<Simulator> simulators_;
};

/// Plays 10 episodes with the policy's mean actions, and returns their mean total reward.
double score_without_noise(const Model& model, const Weights& weights);

}  // namespace impala
