#include "impala/player.h"

#include <limits>
#include <span>

#include <ATen/ATen.h>

#include "impala/network.h"

namespace impala {
namespace {

constexpr int kTestEpisodes = 10;

int draw_seed() {
  return at::randint(std::numeric_limits<int>::max(), {}).item<int>();
}

std::span<float> all_of(const at::Tensor& tensor) {
  return {tensor.data_ptr<float>(), static_cast<std::size_t>(tensor.numel())};
}

/// The numbers of one simulator at one step, in a contiguous tensor of a rollout.
std::span<float> at_step(const at::Tensor& tensor, std::int64_t step, std::int64_t simulator) {
  return {tensor.data_ptr<float>() + step * tensor.stride(0) + simulator * tensor.stride(1),
          static_cast<std::size_t>(tensor.stride(1))};
}

}  // namespace

Player::Player(const Model& model) : task_(model.task()), random_(draw_seed()) {
  for (int index = 0; index < kSimulators; ++index) {
    simulators_.emplace_back(model).reset(random_);
  }
}

Rollout Player::play(const Weights& weights) {
  const auto for_each_step = [](auto... sizes) {
    return at::empty({kStepsPerRollout, kSimulators, sizes...});
  };
  Rollout rollout{.observations = for_each_step(task_.observations),
                  .actions = for_each_step(task_.actions),
                  .log_probs = {},
                  .rewards = for_each_step(),
                  .next_observations = for_each_step(task_.observations),
                  .fell = for_each_step(),
                  .ended = for_each_step(),
                  .scores = {}};
  const at::Tensor noise = at::randn_like(rollout.actions) * weights.at("policy.log_std").exp();

  for (std::int64_t step = 0; step < kStepsPerRollout; ++step) {
    for (int index = 0; index < kSimulators; ++index) {
      simulators_[index].observe(at_step(rollout.observations, step, index));
    }
    const at::Tensor inputs = normalised(weights, rollout.observations[step]);
    rollout.actions[step].copy_(action_means(weights, inputs) + noise[step]);

    for (int index = 0; index < kSimulators; ++index) {
      Simulator& simulator = simulators_[index];
      const Simulator::Outcome outcome = simulator.step(at_step(rollout.actions, step, index));
      simulator.observe(at_step(rollout.next_observations, step, index));
      at_step(rollout.rewards, step, index)[0] = static_cast<float>(outcome.reward);
      at_step(rollout.fell, step, index)[0] = outcome.fell ? 1 : 0;
      at_step(rollout.ended, step, index)[0] = outcome.ended ? 1 : 0;
      if (outcome.ended) {
        rollout.scores.push_back(simulator.score());
        simulator.reset(random_);
      }
    }
  }
  rollout.log_probs = log_probs(weights, rollout.actions - noise, rollout.actions);
  return rollout;
}

double score_without_noise(const Model& model, const Weights& weights) {
  std::mt19937 random(draw_seed());
  Simulator simulator(model);
  const at::Tensor observations = at::empty({model.task().observations});
  double total = 0;
  for (int episode = 0; episode < kTestEpisodes; ++episode) {
    simulator.reset(random);
    for (bool ended = false; !ended;) {
      simulator.observe(all_of(observations));
      const at::Tensor actions = action_means(weights, normalised(weights, observations));
      ended = simulator.step(all_of(actions)).ended;
    }
    total += simulator.score();
  }
  return total / kTestEpisodes;
}

}  // namespace impala
