// What rl_cartpole computes with its default flags, in one thread and with no calls.

#include <cstdint>
#include <utility>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>

#include "harness.h"
#include "rl_cartpole/curve.h"
#include "rl_cartpole/environment.h"
#include "rl_cartpole/flags.h"
#include "rl_cartpole/random_streams.h"
#include "rl_cartpole/reinforce.h"

namespace cartpole {
namespace {

Trajectory play(Policy& policy, Player& player, Environment environment, bool graph_per_step) {
  const c10::AutoGradMode graph(graph_per_step);
  for (Outcome outcome; !outcome.terminated && !outcome.truncated;) {
    const at::Tensor state = environment.observe();
    outcome = environment.step(player.act(state, policy.logits(state)));
    player.trajectory.rewards.push_back(outcome.reward);
    player.trajectory.truncated = outcome.truncated;
  }
  return std::exchange(player.trajectory, {});
}

/// One sample: the seconds a step, until CartPole is solved.
bench::Samples time_run(std::int64_t graph_per_step, bench::Budget /*budget*/) {
  const Flags flags;
  at::manual_seed(flags.seed);
  const auto policy = make_local_policy();
  Reinforce reinforce(flags.gamma);
  Player player(random_stream(flags.seed, 0, Draws::Actions));
  std::mt19937 starts = random_stream(flags.seed, 0, Draws::StartStates);

  const auto start = bench::Clock::now();
  std::uint64_t steps = 0;
  for (Curve curve; !curve.solved() && std::ssize(curve.points()) < flags.max_episodes;) {
    curve.add(reinforce.learn(*policy,
                              {play(*policy, player, Environment(starts), graph_per_step != 0)}));
    steps += curve.points().back().episode.steps;
  }
  return {bench::Seconds(bench::Clock::now() - start).count() / static_cast<double>(steps)};
}

}  // namespace
}  // namespace cartpole

int main(int argc, char** argv) {
  return bench::run_program(argc, argv, [](const bench::Job& job) {
    at::set_num_threads(1);
    job.run({{"cartpole", cartpole::time_run}});
  });
}
