#pragma once

#include <array>
#include <cstdint>

namespace apex {

/// CartPole's state, scaled so that each number is usually between -1 and 1.
using Observation = std::array<float, 4>;

/// An action and what came of it over the next few steps.
struct Transition {
  Observation state = {};
  std::int64_t action = 0;
  /// The discounted sum of those steps' rewards.
  float reward = 0;
  Observation later_state = {};
  /// What the value of `later_state` counts for: nothing, if the pole fell.
  float discount = 0;
};

}  // namespace apex
