#include <string>
#include <vector>

#include "catch_and_torch.h"
#include "examples/saved_policy.h"
#include "rl_cartpole/curve.h"
#include "rl_cartpole/environment.h"
#include "rl_cartpole/policy.h"
#include "rl_cartpole/reinforce.h"
#include "support/files.h"

namespace cartpole {
namespace {

using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::WithinAbs;

Trajectory with_rewards(std::vector<double> rewards, bool truncated = false) {
  return {.states = {}, .actions = {}, .rewards = std::move(rewards), .truncated = truncated};
}

TEST_CASE("The CartPole environment reproduces Gymnasium's trajectories", "[examples]") {
  const auto rows = tensorcall::test::read_csv(DATA_FOLDER "/cartpole-v1.csv");
  Environment environment(State{});
  int endings = 0;
  for (std::size_t line = 1; line < rows.size(); ++line) {
    CAPTURE(line);
    const std::vector<std::string>& row = rows[line];
    const State recorded{.x = std::stod(row.at(2)),
                         .x_dot = std::stod(row.at(3)),
                         .theta = std::stod(row.at(4)),
                         .theta_dot = std::stod(row.at(5))};
    if (row.at(1).empty()) {
      environment = Environment(recorded);
      continue;
    }
    const Outcome outcome = environment.step(std::stoi(row.at(1)));
    CHECK_THAT(environment.state().x, WithinAbs(recorded.x, 1e-6));
    CHECK_THAT(environment.state().x_dot, WithinAbs(recorded.x_dot, 1e-6));
    CHECK_THAT(environment.state().theta, WithinAbs(recorded.theta, 1e-6));
    CHECK_THAT(environment.state().theta_dot, WithinAbs(recorded.theta_dot, 1e-6));
    CHECK(outcome.reward == 1);
    CHECK(outcome.terminated == (std::stoi(row.at(6)) == 1));
    endings += outcome.terminated ? 1 : 0;
  }
  CHECK(endings == 3);
}

TEST_CASE("A CartPole episode is truncated at its 500th step", "[examples]") {
  Environment environment(State{});
  for (int step = 1; step <= 500; ++step) {
    const auto [x, x_dot, theta, theta_dot] = environment.state();
    const Outcome outcome = environment.step(x + 2 * x_dot + 20 * theta + 5 * theta_dot > 0);
    REQUIRE_FALSE(outcome.terminated);
    REQUIRE(outcome.truncated == (step == 500));
  }
}

TEST_CASE("CartPole refuses an action other than 0 or 1", "[examples]") {
  CHECK_THROWS_WITH(Environment(State{}).step(2), ContainsSubstring("0 or 1, not 2"));
}

TEST_CASE("Returns are discounted within each observer's episode", "[examples]") {
  const auto returns = discounted_returns({with_rewards({1, 2, 4}), with_rewards({8, 16})}, 0.5);
  CHECK(returns == std::vector<double>{3, 4, 4, 16, 16});
}

TEST_CASE("A truncated episode's returns do not fall towards its end", "[examples]") {
  const std::vector trajectories{with_rewards({1, 1}, true), with_rewards({1, 1})};
  CHECK_THAT(discounted_returns(trajectories, 0.5),
             Catch::Matchers::Approx(std::vector<double>{2, 2, 1.5, 1}));
  CHECK(discounted_returns(trajectories, 1) == std::vector<double>{502, 501, 2, 1});
}

TEST_CASE("A saved policy gives the same logits with libtorch alone", "[examples]") {
  const tensorcall::test::ScratchFolder folder;
  at::manual_seed(1);
  const auto policy = make_local_policy();
  policy->save(folder / "policy.pt");

  const at::Tensor states = at::randn({16, 4});
  CHECK(at::allclose(examples::testing::SavedPolicy(folder / "policy.pt").logits(states),
                     policy->logits(states), 1e-4, 1e-5));
}

TEST_CASE("CartPole is solved when the running reward passes 475", "[examples]") {
  Curve curve;
  while (!curve.solved()) {
    curve.add({.reward = 500, .steps = 500});
  }
  // The first n for which 0.95^n < 0.05.
  CHECK(curve.points().size() == 59);
}

TEST_CASE("The text chart fits its width for a run of any length", "[examples]") {
  const int episodes = GENERATE(1, 2, 64, 5000);
  const int width = GENERATE(24, 79);
  Curve curve;
  for (int episode = 0; episode < episodes; ++episode) {
    curve.add({.reward = 500, .steps = 500});
  }
  const std::string chart = to_text(curve, width, false);
  CHECK_THAT(chart, ContainsSubstring("episode " + std::to_string(episodes)));
  std::istringstream lines(chart);
  for (std::string line; std::getline(lines, line);) {
    CHECK(std::ssize(line) <= width);
  }
}

}  // namespace
}  // namespace cartpole
