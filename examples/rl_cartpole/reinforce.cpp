#include "rl_cartpole/reinforce.h"

#include <cmath>
#include <numeric>

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "rl_cartpole/environment.h"

namespace cartpole {
namespace {

constexpr double kBaselineStep = 0.1;

double sum(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

double perfect_return(double gamma) {
  double value = 0;
  for (int step = 0; step < Environment::kMaxSteps; ++step) {
    value = Environment::kStepReward + gamma * value;
  }
  return value;
}

// Unlike at::stack, this makes no view of each row.
at::Tensor matrix_of(const std::vector<at::Tensor>& rows) {
  return at::cat(rows).view({std::ssize(rows), -1});
}

}  // namespace

std::int64_t Player::act(const at::Tensor& state, const at::Tensor& logits) {
  const auto logit = logits.accessor<float, 1>();
  const double chance_of_right = 1 / (1 + std::exp(double{logit[0] - logit[1]}));
  const std::int64_t action = std::bernoulli_distribution(chance_of_right)(random) ? 1 : 0;
  trajectory.states.push_back(state);
  trajectory.actions.push_back(action);
  if (logits.requires_grad()) {
    trajectory.logits.push_back(logits);
  }
  return action;
}

std::vector<double> discounted_returns(const std::vector<Trajectory>& trajectories, double gamma) {
  std::vector<double> returns;
  for (const Trajectory& trajectory : trajectories) {
    const std::size_t first = returns.size();
    returns.resize(first + trajectory.rewards.size());
    double future = trajectory.truncated ? perfect_return(gamma) : 0;
    for (std::size_t step = trajectory.rewards.size(); step-- > 0;) {
      future = trajectory.rewards[step] + gamma * future;
      returns[first + step] = future;
    }
  }
  return returns;
}

Episode Reinforce::learn(Policy& policy, const std::vector<Trajectory>& trajectories) {
  std::vector<at::Tensor> states;
  std::vector<at::Tensor> logits;
  std::vector<std::int64_t> actions;
  double reward = 0;
  for (const Trajectory& trajectory : trajectories) {
    states.insert(states.end(), trajectory.states.begin(), trajectory.states.end());
    logits.insert(logits.end(), trajectory.logits.begin(), trajectory.logits.end());
    actions.insert(actions.end(), trajectory.actions.begin(), trajectory.actions.end());
    reward += sum(trajectory.rewards);
  }

  const std::vector<double> returns = discounted_returns(trajectories, gamma_);
  const double mean_return = sum(returns) / static_cast<double>(returns.size());
  const double baseline = std::lerp(baseline_.value_or(mean_return), mean_return, kBaselineStep);
  baseline_ = baseline;
  // Not divided by their spread: once the pole stays up, that would blow noise up into full steps.
  const at::Tensor advantages = (at::tensor(returns) - baseline).to(at::kFloat);

  policy.minimize([&] {
    const at::Tensor log_chances =
        (logits.empty() ? policy.logits(matrix_of(states)) : matrix_of(logits)).log_softmax(1);
    const at::Tensor chosen = log_chances.gather(1, at::tensor(actions).unsqueeze(1)).squeeze(1);
    return -(chosen * advantages).sum();
  });
  return {.reward = reward / static_cast<double>(trajectories.size()), .steps = actions.size()};
}

}  // namespace cartpole
