#pragma once

#include <cstdint>
#include <numbers>
#include <random>

#include <ATen/core/Tensor.h>

namespace cartpole {

/// The cart's position in metres and the pole's angle in radians, each with its rate of change.
struct State {
  double x = 0;
  double x_dot = 0;
  double theta = 0;
  double theta_dot = 0;
};

struct Outcome {
  double reward = 0;
  bool terminated = false;  ///< The pole fell, or the cart left the track.
  bool truncated = false;   ///< Time ran out.
};

/// Gymnasium's CartPole-v1, the problem of Barto, Sutton and Anderson (1983).
class Environment {
 public:
  static constexpr double kMaxPosition = 2.4;
  static constexpr double kMaxAngle = 12 * std::numbers::pi / 180;
  static constexpr int kMaxSteps = 500;
  static constexpr double kStepReward = 1;

  /// Starts an episode with the pole almost upright and almost at rest.
  explicit Environment(std::mt19937& random);
  explicit Environment(const State& start) : state_(start) {}

  /// Pushes the cart left (0) or right (1) for 20 ms.
  Outcome step(std::int64_t action);

  [[nodiscard]] const State& state() const { return state_; }

  /// The state as a tensor of four floats.
  [[nodiscard]] at::Tensor observe() const;

 private:
  State state_;
  int steps_ = 0;
};

}  // namespace cartpole
