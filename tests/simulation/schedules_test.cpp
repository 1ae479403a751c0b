#include <catch2/catch_test_macros.hpp>

#include "simulation/schedule.h"

namespace tensorcall::test {
namespace {

constexpr std::array<Scenario, 8> kScenarios{
    calls_scenario,    flow_control_scenario, turns_scenario,  references_scenario,
    backward_scenario, streams_scenario,      queues_scenario, stopping_scenario};
/// For all scenarios together, unless SIMULATION_SCHEDULES says otherwise.
constexpr uint64_t kDefaultSchedules = 6'800;

struct Result {
  std::vector<std::string> violations;
  std::set<std::string> reached;
  uint64_t fingerprint;
};

Result run_schedule(Scenario scenario, uint64_t seed) {
  Schedule run(seed);
  scenario(run);
  return {run.violations(), run.reached(), run.fingerprint()};
}

/// Runs a scenario for its share of the seeds, and stops at the first that violates an invariant.
/// So that its checks cannot pass for want of cases, the seeds must reach all of `cases`.
void explore(Scenario scenario, std::set<std::string> cases) {
  const uint64_t schedules =
      number_from_environment("SIMULATION_SCHEDULES").value_or(kDefaultSchedules);
  const uint64_t first = chosen_seed().value_or(0);
  const uint64_t count =
      chosen_seed() ? 1 : (schedules + kScenarios.size() - 1) / kScenarios.size();
  cases.insert({"a value", "PeerLostError", "a cut link", "a dead worker"});
  for (uint64_t seed = first; seed - first < count; ++seed) {
    INFO("SIMULATION_SEED=" << seed << " replays this schedule");
    const Result result = run_schedule(scenario, seed);
    REQUIRE(result.violations == std::vector<std::string>());
    std::erase_if(cases, [&](const std::string& name) { return result.reached.contains(name); });
  }
  if (!chosen_seed() && schedules >= kDefaultSchedules) {
    CHECK(cases == std::set<std::string>());
  }
}

TEST_CASE("Each call runs at most once, and ends once with its result or a fitting error",
          "[.][schedules][calls]") {
  explore(calls_scenario,
          {"RemoteError", "TimeoutError", "CancelledError", "a handler that saw its cancellation"});
}

TEST_CASE("Windows bound the calls under way, and always empty again",
          "[.][schedules][flow_control]") {
  explore(flow_control_scenario,
          {"a full window", "OverloadedError", "TimeoutError", "CancelledError"});
}

TEST_CASE("Methods take turns in each caller's order, and their deadlocks are found",
          "[.][schedules][turns]") {
  explore(turns_scenario, {"a callback", "a deadlock", "TimeoutError", "CancelledError"});
}

TEST_CASE("An object is freed exactly when its last reference goes", "[.][schedules][references]") {
  explore(references_scenario, {});
}

TEST_CASE("Backward passes give the local gradients, and their contexts are released",
          "[.][schedules][backward]") {
  explore(backward_scenario, {"a finished pass", "RemoteError", "TimeoutError"});
}

TEST_CASE("A stream's values come in order and within a bound, and its code is always destroyed",
          "[.][schedules][streams]") {
  explore(streams_scenario, {"a dropped stream", "RemoteError", "TimeoutError"});
}

TEST_CASE("A name has one publisher, and a queue neither loses nor repeats an item",
          "[.][schedules][queues]") {
  explore(queues_scenario, {"a push that was withdrawn", "TimeoutError", "CancelledError"});
}

TEST_CASE("A graceful stop returns everywhere, and not before all work is done",
          "[.][schedules][stopping]") {
  explore(stopping_scenario, {"work that outlasts the clients"});
}

constexpr uint64_t kReplayedSeeds = 20;

TEST_CASE("A seed gives one schedule, whatever ran before it, and other seeds give others",
          "[replay]") {
  for (size_t index = 0; index < kScenarios.size(); ++index) {
    std::vector<uint64_t> fingerprints(kReplayedSeeds);
    for (uint64_t seed = 0; seed < kReplayedSeeds; ++seed) {
      fingerprints[seed] = run_schedule(kScenarios[index], seed).fingerprint;
    }
    for (uint64_t seed = kReplayedSeeds; seed-- > 0;) {
      CAPTURE(index, seed);
      CHECK(run_schedule(kScenarios[index], seed).fingerprint == fingerprints[seed]);
    }
    CHECK(std::set(fingerprints.begin(), fingerprints.end()).size() == kReplayedSeeds);
  }
}

TEST_CASE("A seed gives the same schedule as the first thing that a process runs", "[replay]") {
  const Process::Main replay = [](const Process::Arguments& arguments) {
    const Result result = run_schedule(kScenarios.at(std::stoul(arguments[0])), kReplayedSeeds);
    return std::to_string(result.fingerprint) == arguments[1] ? 0 : 1;
  };
  for (size_t index = 0; index < kScenarios.size(); ++index) {
    CAPTURE(index);
    const uint64_t fingerprint = run_schedule(kScenarios[index], kReplayedSeeds).fingerprint;
    CHECK(Process(replay, {std::to_string(index), std::to_string(fingerprint)}).wait() == 0);
  }
}

}  // namespace
}  // namespace tensorcall::test
