#include "apex_dqn/carts.h"

#include <algorithm>
#include <cmath>

namespace apex {
namespace {

using cartpole::Environment;

Observation observe(const Environment& environment) {
  const cartpole::State& state = environment.state();
  return {static_cast<float>(state.x / Environment::kMaxPosition),
          static_cast<float>(state.x_dot / 2),
          static_cast<float>(state.theta / Environment::kMaxAngle),
          static_cast<float>(state.theta_dot / 2)};
}

}  // namespace

double exploration_rate(int index, int count) {
  return std::pow(0.4, 1 + 7.0 * index / std::max(1, count - 1));
}

Explorers::Explorers(const std::vector<double>& exploration_rates, std::mt19937 random)
    : random_(random) {
  for (const double rate : exploration_rates) {
    carts_.push_back({rate, Environment(random_)});
  }
}

void Explorers::step(const GreedyPolicy& policy, std::vector<Transition>& completed) {
  std::vector<Observation> states(carts_.size());
  std::ranges::transform(carts_, states.begin(),
                         [](const Cart& cart) { return observe(cart.environment); });
  const std::vector<std::int64_t> best = policy(states);

  for (std::size_t i = 0; i < carts_.size(); ++i) {
    auto& [rate, environment, unfinished] = carts_[i];
    const bool explores = std::bernoulli_distribution(rate)(random_);
    const std::int64_t action = explores ? static_cast<std::int64_t>(random_() % 2) : best[i];
    const cartpole::Outcome outcome = environment.step(action);

    unfinished.push_back({.state = states[i], .action = action, .discount = 1});
    for (Transition& transition : unfinished) {
      transition.reward += transition.discount * static_cast<float>(outcome.reward);
      transition.later_state = observe(environment);
      // The end of time is no fault of the state's, so only a fall cuts off its value.
      transition.discount *= outcome.terminated ? 0 : kGamma;
    }
    const bool ended = outcome.terminated || outcome.truncated;
    while (unfinished.size() >= (ended ? 1 : kLookahead)) {
      completed.push_back(unfinished.front());
      unfinished.pop_front();
    }
    if (ended) {
      environment = Environment(random_);
    }
  }
}

double mean_reward(const GreedyPolicy& policy, int episodes, std::mt19937& random) {
  std::vector<Environment> running;
  running.reserve(episodes);
  for (int i = 0; i < episodes; ++i) {
    running.emplace_back(random);
  }
  double total = 0;
  while (!running.empty()) {
    std::vector<Observation> states(running.size());
    std::ranges::transform(running, states.begin(), observe);
    const std::vector<std::int64_t> actions = policy(states);
    std::vector<Environment> survivors;
    for (std::size_t i = 0; i < running.size(); ++i) {
      const cartpole::Outcome outcome = running[i].step(actions[i]);
      total += outcome.reward;
      if (!outcome.terminated && !outcome.truncated) {
        survivors.push_back(running[i]);
      }
    }
    running = std::move(survivors);
  }
  return total / episodes;
}

}  // namespace apex
