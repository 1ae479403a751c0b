#include "rl_cartpole/environment.h"

#include <cmath>
#include <stdexcept>
#include <string>

#include <ATen/ops/tensor.h>

namespace cartpole {
namespace {

constexpr double kGravity = 9.8;
constexpr double kCartMass = 1.0;
constexpr double kPoleMass = 0.1;
constexpr double kTotalMass = kCartMass + kPoleMass;
constexpr double kHalfPoleLength = 0.5;
constexpr double kPoleMoment = kPoleMass * kHalfPoleLength;
constexpr double kPushForce = 10.0;
constexpr double kSecondsPerStep = 0.02;
constexpr double kStartSpread = 0.05;

State random_start(std::mt19937& random) {
  std::uniform_real_distribution<double> near_zero(-kStartSpread, kStartSpread);
  return {.x = near_zero(random),
          .x_dot = near_zero(random),
          .theta = near_zero(random),
          .theta_dot = near_zero(random)};
}

}  // namespace

Environment::Environment(std::mt19937& random) : Environment(random_start(random)) {}

Outcome Environment::step(std::int64_t action) {
  if (action != 0 && action != 1) {
    throw std::invalid_argument("a CartPole action is 0 or 1, not " + std::to_string(action));
  }
  const auto [x, x_dot, theta, theta_dot] = state_;
  const double sin = std::sin(theta);
  const double cos = std::cos(theta);
  const double force = action == 1 ? kPushForce : -kPushForce;

  const double thrust = (force + kPoleMoment * theta_dot * theta_dot * sin) / kTotalMass;
  const double effective_length = kHalfPoleLength * (4.0 / 3 - kPoleMass * cos * cos / kTotalMass);
  const double theta_acceleration = (kGravity * sin - cos * thrust) / effective_length;
  const double x_acceleration = thrust - kPoleMoment * theta_acceleration * cos / kTotalMass;

  state_ = {.x = x + kSecondsPerStep * x_dot,
            .x_dot = x_dot + kSecondsPerStep * x_acceleration,
            .theta = theta + kSecondsPerStep * theta_dot,
            .theta_dot = theta_dot + kSecondsPerStep * theta_acceleration};
  ++steps_;

  const bool fell = std::abs(state_.x) > kMaxPosition || std::abs(state_.theta) > kMaxAngle;
  return {.reward = kStepReward, .terminated = fell, .truncated = !fell && steps_ >= kMaxSteps};
}

at::Tensor Environment::observe() const {
  return at::tensor({static_cast<float>(state_.x), static_cast<float>(state_.x_dot),
                     static_cast<float>(state_.theta), static_cast<float>(state_.theta_dot)});
}

}  // namespace cartpole
