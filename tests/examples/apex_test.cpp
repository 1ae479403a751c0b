#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "apex_dqn/carts.h"
#include "apex_dqn/replay.h"
#include "examples/runs.h"
#include "support/checks.h"

namespace examples::testing {
namespace {

using Catch::Matchers::WithinAbs;

std::vector<apex::Transition> numbered_transitions(int64_t first, int64_t count) {
  std::vector<apex::Transition> transitions(count);
  for (apex::Transition& transition : transitions) {
    transition.action = first++;
  }
  return transitions;
}

TEST_CASE("The replay buffer draws its latest transitions by their errors", "[examples]") {
  apex::Replay replay({.capacity = 3, .warm_up = 0, .priority_exponent = 1, .weight_exponent = 1},
                      1);
  replay.add(numbered_transitions(0, 4), {1000, 10, -30, 10});
  replay.update({0, 3}, {1000, 60});  // The first has been dropped, and its slot is the last's.
  const apex::Sample sample = replay.sample(1000).get();
  std::map<int64_t, int> draws;
  std::map<int64_t, float> weights;
  for (std::size_t i = 0; i < sample.ids.size(); ++i) {
    REQUIRE(sample.ids[i] == sample.transitions[i].action);
    ++draws[sample.ids[i]];
    weights[sample.ids[i]] = sample.weights[i];
  }
  CHECK(draws[0] == 0);
  for (const auto& [id, error] : {std::pair(1, 10.0), {2, 30.0}, {3, 60.0}}) {
    CHECK_THAT(draws[id], WithinAbs(10 * error, 2));
    CHECK_THAT(weights[id], WithinAbs(10 / error, 1e-3));
  }
  CHECK_FAILS(replay.update({1}, {NAN}), std::invalid_argument, "finite");
}

TEST_CASE("The replay buffer makes the faster of actors and learners wait", "[examples]") {
  apex::Replay replay({.warm_up = 4, .draws_per_transition = 2, .lead = 2}, 1);
  const auto add = [&](int count) {
    return replay.add(numbered_transitions(0, count), std::vector<float>(count));
  };
  const auto early = replay.sample(2);
  CHECK(add(3).get());
  CHECK_FALSE(early.done());
  const auto ahead = add(4);
  CHECK(early.done());
  CHECK_FALSE(ahead.done());
  CHECK(replay.sample(2).done());
  CHECK(ahead.done());

  const auto last = add(10);
  replay.close();
  CHECK_FALSE(last.get());
}

TEST_CASE("A transition spans five steps, or those up to a fall", "[examples]") {
  apex::Explorers cart({0.0}, std::mt19937(1));  // NOLINT(bugprone-random-generator-seed)
  std::vector<apex::Transition> seen;
  while (seen.empty() || seen.back().discount > 0) {
    cart.step([](const auto&) { return std::vector<int64_t>{1}; }, seen);
  }
  REQUIRE(seen.size() > 5);
  CHECK_THAT(seen[0].reward, WithinAbs((1 - std::pow(0.99, 5)) / 0.01, 1e-4));
  CHECK_THAT(seen[0].discount, WithinAbs(std::pow(0.99, 5), 1e-6));
  CHECK(seen[0].later_state == seen[5].state);
  CHECK(seen.back().reward == 1);
  CHECK(std::ranges::count(seen, 0.0F, &apex::Transition::discount) == 5);
}

// Random play scores about 22. The last stretch to 475 can take ten times as long as this.
TEST_CASE("apex_dqn learns to balance with one learner and with two", "[examples][data_parallel]") {
  const std::string learners = GENERATE("1", "2");
  CHECK(reached_figure({APEX_PROGRAM, "--learners", learners, "--target", "120"},
                       "with " + learners + R"( learner[^]*Mean reward ([\d.]+) over 20 )") >= 120);
}

TEST_CASE("apex_dqn fails when cut short, and needs an actor", "[examples]") {
  check_fails_with({APEX_PROGRAM, "--world-size", "4", "--learners", "2", "--max-updates", "1"}, 1,
                   "misses the target of 475, after 1 update ");
  check_fails_with({APEX_PROGRAM, "--learners", "3"}, 2, "less than the world size");
}

}  // namespace
}  // namespace examples::testing
