// The simulator and the learning rule of the example impala, with no other worker.

#include <cmath>
#include <string>
#include <vector>

#include "common/chart.h"
#include "examples/impala_python.h"
#include "impala/network.h"
#include "impala/player.h"
#include "impala/ppo.h"
#include "impala/simulator.h"
#include "impala/tensor_file.h"
#include "support/files.h"

namespace impala {
namespace {

using namespace examples::testing;
using namespace tensorcall::test;
using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::WithinAbs;

void check_close(const at::Tensor& found, const at::Tensor& expected) {
  INFO(found << "\nis to be\n" << expected);
  REQUIRE(found.sizes() == expected.sizes());
  CHECK(at::allclose(found, expected, 1e-5, 1e-5));
}

TEST_CASE("V-trace carries an advantage back by its importance, within an episode", "[examples]") {
  const at::Tensor errors = torch::tensor({{1.0, 1.0}, {2.0, 2.0}, {8.0, 8.0}});
  const at::Tensor importance = torch::tensor({{0.1, 1.0}, {0.5, 1.0}, {0.25, 1.0}});
  const at::Tensor ended = torch::tensor({{0.0, 0.0}, {0.0, 1.0}, {0.0, 0.0}});
  // On the left, 3 = 2 + 0.5 * 0.25 * 8 and 1.75 = 1 + 0.5 * 0.5 * 3.
  check_close(vtrace_advantages(errors, importance, ended, 0.5),
              torch::tensor({{1.75, 2.0}, {3.0, 2.0}, {8.0, 8.0}}));
}

TEST_CASE("PPO clips a change that gains, and not one that loses", "[examples]") {
  check_close(clipped_gains(torch::tensor({1.1, 1.5, 0.5, 1.5, 0.5}),
                            torch::tensor({2.0, 2.0, 2.0, -2.0, -2.0})),
              torch::tensor({2.2, 2.4, 1.0, -3.0, -1.6}));
}

TEST_CASE("impala's policy is a normal distribution over normalised inputs", "[examples]") {
  Weights weights = initial_weights({"test", 1, 2});
  weights.at("policy.log_std") = torch::tensor({1.0, 2.0}).log();
  // The densities at 1 of N(0, 1) and at 3 of N(3, 4).
  check_close(log_probs(weights, torch::tensor({0.0, 3.0}), torch::tensor({1.0, 3.0})).exp(),
              torch::tensor(0.2419707 * 0.1994711));

  // Together these have a mean of 5 and a variance of 4.
  update_statistics(weights, torch::tensor({2.0, 4.0, 4.0}).unsqueeze(1));
  update_statistics(weights, torch::tensor({4.0, 5.0, 5.0, 7.0, 9.0}).unsqueeze(1));
  check_close(normalised(weights, torch::tensor({{1.0}, {6.0}, {500.0}})),
              torch::tensor({{-2.0}, {0.5}, {10.0}}));
}

TEST_CASE("A unicycle that stands exactly upright runs out of time", "[examples]") {
  Simulator simulator{Model(std::nullopt)};
  const std::vector<float> idle{0};
  Simulator::Outcome outcome;
  int steps = 0;
  for (; !outcome.ended; ++steps) {
    outcome = simulator.step(idle);
  }
  CHECK(steps == 1000);
  CHECK_FALSE(outcome.fell);
  CHECK_THAT(simulator.score(), WithinAbs(1000, 0.01));
}

TEST_CASE("A rollout's steps follow one another, and add up to its scores", "[examples]") {
  at::manual_seed(1);
  const Model model(std::nullopt);
  const Weights weights = initial_weights(model.task());
  const Rollout rollout = Player(model).play(weights);

  const at::Tensor means = action_means(weights, normalised(weights, rollout.observations));
  check_close(rollout.log_probs, log_probs(weights, means, rollout.actions));
  const at::Tensor goes_on =
      (rollout.next_observations.slice(0, 0, -1) == rollout.observations.slice(0, 1)).all(2);
  CHECK(goes_on.equal(rollout.ended.slice(0, 0, -1) == 0));

  const at::Tensor is_in_ended_episode = rollout.ended.flip(0).cumsum(0).flip(0) > 0;
  REQUIRE_FALSE(rollout.scores.empty());
  CHECK(std::ssize(rollout.scores) == rollout.fell.sum().item<int>());
  CHECK_THAT(at::tensor(rollout.scores).sum().item<double>(),
             WithinAbs((rollout.rewards * is_in_ended_episode).sum().item<double>(), 0.01));
}

TEST_CASE("A test of impala's policy leaves out its noise", "[examples]") {
  const Model model(std::nullopt);
  Weights weights = initial_weights(model.task());
  const auto score_with = [&](double log_std) {
    weights.at("policy.log_std").fill_(log_std);
    at::manual_seed(1);
    return score_without_noise(model, weights);
  };
  CHECK(score_with(-5) == score_with(5));
  CHECK(score_with(0) < 300);  // An untrained rider soon falls.
}

/// A trainer that has had an update, and a rollout that was played before it.
struct Trained {
  Trained() {
    at::manual_seed(1);
    const Model model(std::nullopt);
    task = model.task();
    trainer = std::make_unique<Trainer>(task, at::kCPU);
    Player player(model);
    rollout = player.play(trainer->weights());
    rollout.ended[20].fill_(1);  // As if time had run out.
    trainer->update({player.play(trainer->weights())});
  }

  Weights state_after_update(Trainer& updated) const {
    at::manual_seed(2);
    updated.update({rollout});
    return updated.state();
  }

  Task task;
  std::unique_ptr<Trainer> trainer;
  Rollout rollout;
  ScratchFile file;
};

TEST_CASE("A restored trainer takes the same next step as the one that was saved", "[examples]") {
  const Trained saved;
  write_tensors(saved.file.path(), saved.trainer->state());
  Trainer restored(saved.task, at::kCPU);
  restored.restore(read_tensors(saved.file.path()));

  const Weights expected = saved.state_after_update(*saved.trainer);
  for (const auto& [name, tensor] : saved.state_after_update(restored)) {
    INFO(name);
    check_close(tensor, expected.at(name));
  }
}

TEST_CASE("A chart scales to its highest value, and escapes its title", "[examples]") {
  const examples::Chart chart{
      .title = "a<b", .step_name = "update", .trend = {"score", {-5, 1900}}, .target = 1500};
  CHECK_THAT(to_text(chart, 22, false), ContainsSubstring("\n2000 |        ........\n") &&
                                            ContainsSubstring("\n 400 |        ########\n"));
  CHECK_THAT(to_svg(chart), ContainsSubstring(">2000<") && ContainsSubstring(">a&lt;b<"));
  CHECK(examples::progress_bar(-5, 480) == "[------------------------] -5 of 480");
}

#ifdef PYTHON_HAS_GYMNASIUM
TEST_CASE("impala's Python learner takes the same step as its C++ one", "[examples]") {
  const Trained saved;
  const Weights before = saved.trainer->state();
  Weights given{{"observations", saved.rollout.observations},
                {"actions", saved.rollout.actions},
                {"log_probs", saved.rollout.log_probs},
                {"rewards", saved.rollout.rewards},
                {"next_observations", saved.rollout.next_observations},
                {"fell", saved.rollout.fell},
                {"ended", saved.rollout.ended}};
  given.insert(before.begin(), before.end());
  write_tensors(saved.file.path(), given);
  run_to_target(python_command("tests/examples/impala_twin.py", {"update", saved.file.path()}));

  const Weights pythons = read_tensors(saved.file.path());
  CHECK(pythons.size() == before.size());
  for (const auto& [name, tensor] : saved.state_after_update(*saved.trainer)) {
    INFO(name);
    CHECK((pythons.at(name) - tensor).norm().item<double>() <
          0.01 * (tensor - before.at(name)).norm().item<double>());
  }
}

TEST_CASE("impala's hopper moves, earns and falls as Gymnasium's does", "[examples]") {
  at::manual_seed(1);
  // Strong actions are clipped and reach the limit on velocities, and weak ones last longer.
  const Weights episodes{{"wild", 2 * at::randn({200, 3})},
                         {"steady", at::ones({200, 3})},
                         {"crouching", -0.3 * at::ones({200, 3})},
                         {"gentle", 0.1 * at::randn({400, 3})}};
  const ScratchFile file;
  write_tensors(file.path(), episodes);
  Program twin(python_command("tests/examples/impala_twin.py", {"hop", file.path()}));
  const Model model(twin.next_match("^model: (.*)"));
  REQUIRE(twin.finish().exit_code == 0);
  CHECK(model.task() == Task{"hopper", 11, 3});

  for (const auto& [name, expected] : read_tensors(file.path())) {
    Simulator simulator(model);
    const at::Tensor found = at::empty_like(expected);
    for (std::int64_t step = 0; step < expected.size(0); ++step) {
      const auto outcome = simulator.step({episodes.at(name)[step].data_ptr<float>(), 3});
      simulator.observe({found[step].data_ptr<float>(), 11});
      found[step][11] = outcome.reward;
      found[step][12] = outcome.fell;
    }
    INFO(name);
    CHECK(expected[-1][12].item<float>() == 1);
    CHECK((found - expected).abs().max().item<double>() < 1e-4);
  }
}
#endif

}  // namespace
}  // namespace impala
