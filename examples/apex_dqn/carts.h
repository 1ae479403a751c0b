// Several CartPoles side by side, so that one forward pass chooses all their actions.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <random>
#include <vector>

#include "apex_dqn/transition.h"
#include "rl_cartpole/environment.h"

namespace apex {

inline constexpr float kGamma = 0.99F;
/// How many steps a transition spans, unless its episode ends first.
inline constexpr std::size_t kLookahead = 5;

/// The best action for each state.
using GreedyPolicy = std::function<std::vector<std::int64_t>(const std::vector<Observation>&)>;

/// Ape-X's rate for the cart at `index` of `count`: from 0.4 down to 0.4 to the power of 8.
double exploration_rate(int index, int count);

/// Carts that play episode after episode, each with its own chance of a random action.
class Explorers {
 public:
  Explorers(const std::vector<double>& exploration_rates, std::mt19937 random);

  /// Moves every cart one step, and appends the transitions that this completes.
  void step(const GreedyPolicy& policy, std::vector<Transition>& completed);

 private:
  struct Cart {
    double exploration_rate;
    cartpole::Environment environment;
    /// Its latest actions, oldest first.
    std::deque<Transition> unfinished = {};
  };

  std::mt19937 random_;
  std::vector<Cart> carts_;
};

/// The mean reward of that many new episodes, with no exploration.
double mean_reward(const GreedyPolicy& policy, int episodes, std::mt19937& random);

}  // namespace apex
