#include <algorithm>
#include <csignal>
#include <cstdint>
#include <regex>
#include <string>
#include <vector>

#include <tensorcall/train/files/output_file.h>

#include "catch_and_torch.h"
#include "examples/saved_policy.h"
#include "rl_cartpole/environment.h"
#include "support/files.h"
#include "support/program.h"

namespace examples::testing {
namespace {

using namespace tensorcall::test;
using Catch::Matchers::ContainsSubstring;
using Strings = std::vector<std::string>;

Finished run_cartpole(Strings flags, const Strings& settings = {}) {
  flags.insert(flags.begin(), CARTPOLE_PROGRAM);
  return Program(flags, settings).finish();
}

int steps_balanced_by(const SavedPolicy& policy) {
  cartpole::Environment environment({.x = 0.02, .x_dot = -0.03, .theta = 0.04, .theta_dot = 0.01});
  for (int steps = 1;; ++steps) {
    const auto action = policy.logits(environment.observe()).argmax().item<std::int64_t>();
    if (const auto outcome = environment.step(action); outcome.terminated || outcome.truncated) {
      return steps;
    }
  }
}

TEST_CASE("The README's program uses a remote object", "[examples]") {
  const Finished run = Program({HELLO_PROGRAM}).finish();
  CHECK(run.output == "42\n");
  CHECK(run.exit_code == 0);
  CHECK_FALSE(run.left_processes);
}

TEST_CASE("rl_cartpole solves CartPole and saves a policy that balances the pole", "[examples]") {
  const ScratchFolder folder;
  const Finished run = run_cartpole({"--save", folder / "policy.pt"});
  INFO(run.output);
  REQUIRE(run.exit_code == 0);
  CHECK(run.figure(R"(Solved in \d+ episodes: the running reward is (\d+))") >= 475);
  CHECK(run.figure(R"(([\d,]+) steps a second)") > 0);
  CHECK(
      std::ranges::all_of(run.output, [](char c) { return c == '\n' || (c >= ' ' && c <= '~'); }));
  CHECK_FALSE(run.left_processes);
  CHECK(steps_balanced_by(SavedPolicy(folder / "policy.pt")) == 500);
  CHECK(folder.entries() == 1);
}

TEST_CASE("rl_cartpole solves CartPole with its layers on different workers", "[examples]") {
  const ScratchFolder folder;
  const Finished run =
      run_cartpole({"--split-policy", "--traffic", "--save", folder / "policy.pt"});
  INFO(run.output);
  REQUIRE(run.exit_code == 0);
  CHECK(steps_balanced_by(SavedPolicy(folder / "policy.pt")) == 500);
  // Besides its own call at each step, the observer answers one for the hidden layer.
  CHECK(run.figure(R"(observer1 sent ([\d,]+) message)") +
            run.figure(R"(observer1 sent .* and ([\d,]+) through)") >=
        2 * run.figure(R"(([\d,]+) steps in)"));
}

TEST_CASE("rl_cartpole solves CartPole with its observers' steps in batches", "[examples][batch]") {
  const Finished run = run_cartpole({"--batch", "--world-size", "3"});
  INFO(run.output);
  REQUIRE(run.exit_code == 0);
  const double steps = run.figure(R"(([\d,]+) steps in)");
  const double batches = run.figure(R"(([\d,]+) batched forward passes)");
  CHECK(batches < steps);
  CHECK(2 * batches >= steps);
  CHECK_FALSE(run.left_processes);
}

TEST_CASE("Batches and a graph for each step teach rl_cartpole the same policy",
          "[examples][batch]") {
  const ScratchFolder folder;
  const auto logits_after = [&](const std::string& episodes, Strings flags) {
    flags.insert(flags.end(),
                 {"--world-size", "3", "--max-episodes", episodes, "--save", folder / "policy.pt"});
    REQUIRE_THAT(run_cartpole(flags).output, ContainsSubstring("Not solved in " + episodes));
    return SavedPolicy(folder / "policy.pt").logits(at::eye(4));
  };
  const at::Tensor plain = logits_after("6", {});
  const auto one_update = plain.dist(logits_after("5", {})).item<double>();
  for (const Strings& flags :
       {Strings{"--batch"}, Strings{"--graph-per-step"}, Strings{"--batch", "--graph-per-step"}}) {
    CAPTURE(flags);
    CHECK(plain.dist(logits_after("6", flags)).item<double>() < 0.01 * one_update);
  }
}

#if TENSORCALL_WITH_TENSORPIPE
TEST_CASE("rl_cartpole solves CartPole with every call on TensorPipe", "[examples]") {
  const Finished run = run_cartpole({"--traffic"}, {"TENSORCALL_PIPE_EVERYTHING=1"});
  INFO(run.output);
  REQUIRE(run.exit_code == 0);
  CHECK_THAT(run.output, ContainsSubstring("Solved in"));
  const double calls = run.figure(R"(([\d,]+) steps in)");
  for (const std::string worker : {"agent", "observer1"}) {
    CHECK(run.figure(worker + R"( sent ([\d,]+) messages? over control links)") == 0);
    CHECK(run.figure(worker + R"( sent .* and ([\d,]+) through TensorPipe)") >= calls);
  }
}
#endif

TEST_CASE("A seed decides rl_cartpole's run, however the observers interleave", "[examples]") {
  const ScratchFolder folder;
  const auto weights = [&](const std::string& size_flag, const std::string& seed) {
    const Finished run = run_cartpole(
        {size_flag, "4", "--seed", seed, "--max-episodes", "12", "--save", folder / "policy.pt"});
    REQUIRE_THAT(run.output, ContainsSubstring("3 observers") && ContainsSubstring("12 episodes"));
    return SavedPolicy(folder / "policy.pt").logits(at::eye(4));
  };
  const at::Tensor first = weights("--world-size", "7");
  CHECK(first.equal(weights("--world_size", "7")));
  CHECK_FALSE(first.equal(weights("--world-size", "8")));
}

TEST_CASE("rl_cartpole fails when it misses its target, and still writes curves", "[examples]") {
  const ScratchFolder folder;
  const Finished run =
      run_cartpole({"--world-size", "3", "--max-episodes", "5", "--log-interval", "2", "--curve",
                    folder / "curve.csv", "--curve", folder / "curve.svg"});
  INFO(run.output);
  CHECK(run.exit_code == 1);
  CHECK_THAT(run.output, ContainsSubstring("Not solved in 5 episodes"));
  CHECK_THAT(run.output, ContainsSubstring("episode    4") && !ContainsSubstring("episode    3"));
  CHECK_FALSE(run.left_processes);

  const auto rows = read_csv(folder / "curve.csv");
  REQUIRE(rows.size() == 6);
  CHECK(rows[0] == Strings{"episode", "steps", "reward", "running_reward"});
  double running = 0;
  double steps = 0;
  for (std::size_t episode = 1; episode < rows.size(); ++episode) {
    const Strings& row = rows[episode];
    steps += std::stod(row.at(1));
    running = 0.95 * running + 0.05 * std::stod(row.at(2));
    CHECK(row.at(0) == std::to_string(episode));
    CHECK(std::stod(row.at(1)) == 2 * std::stod(row.at(2)));
    CHECK_THAT(std::stod(row.at(3)), Catch::Matchers::WithinAbs(running, 1e-3));
  }
  CHECK(steps == run.figure(R"(([\d,]+) steps in)"));

  const std::string svg = read_file(folder / "curve.svg");
  CHECK_THAT(svg, Catch::Matchers::StartsWith("<svg ") && Catch::Matchers::EndsWith("</svg>\n"));
  const std::regex five_points(R"(points="([\d.]+,[\d.]+ ?){5}")");
  CHECK(std::distance(std::sregex_iterator(svg.begin(), svg.end(), five_points), {}) == 2);
}

TEST_CASE("rl_cartpole names a bad flag and does not train", "[examples]") {
  struct Mistake {
    Strings flags;
    std::string message;
    Strings settings = {};
  };
  const Mistake mistake = GENERATE(values<Mistake>({
      {{"--world-size", "1"}, R"(--world-size must be a whole number from 2 to 256, not "1")"},
      {{"--world_size", "2.5"}, R"(not "2.5")"},
      {{"--gamma", "1.5"}, R"(--gamma must be a number from 0 to 1, not "1.5")"},
      {{"--gamma", "nan"}, R"(not "nan")"},
      {{"--seed", "-1"}, "--seed must be a whole number from 0"},
      {{"--log-interval", "0"}, "--log-interval must be"},
      {{"--max-episodes", "99999999999"}, "--max-episodes must be"},
      {{"--episodes", "3"}, "--episodes"},
      {{"--save"}, "--save"},
      {{"--graph-per-step", "--split-policy"}, "excludes"},
      {{"--elastic", "--split-policy"}, "excludes"},
      {{"--save", "absent/policy.pt"}, R"(cannot write "absent/policy.pt": No such file)"},
      {{"--curve", "absent/curve.svg"}, R"(cannot write "absent/curve.svg": No such file)"},
      {{"--curve", "curve.png"}, "--curve must end in .svg or .csv"},
      {{"--save", "twice.csv", "--curve", "./twice.csv"}, "is given for two outputs"},
      {{"--world-size", "3"}, "gives a world size of 2", {"RANK=0", "WORLD_SIZE=2"}},
      {{}, "world size of 1, but it must be", {"RANK=0", "WORLD_SIZE=1"}},
  }));
  CAPTURE(mistake.flags);
  const Finished run = run_cartpole(mistake.flags, mistake.settings);
  CHECK(run.exit_code == 2);
  CHECK_THAT(run.output, ContainsSubstring(mistake.message) && !ContainsSubstring("Training"));
}

TEST_CASE("rl_cartpole's help lists its flags", "[examples]") {
  const Finished run = run_cartpole({"--help"});
  CHECK(run.exit_code == 0);
  for (const char* flag : {"--world-size", "--seed", "--traffic", "--gamma", "--log-interval",
                           "--max-episodes", "--save", "--curve"}) {
    CHECK_THAT(run.output, ContainsSubstring(flag));
  }
}

TEST_CASE("Ctrl-C stops all of rl_cartpole's processes and keeps an old policy", "[examples]") {
  const ScratchFolder folder;
  tensorcall::write_atomically(folder / "policy.pt", "old");
  // With no regard for later rewards it never learns, so it cannot finish first.
  Program program({CARTPOLE_PROGRAM, "--world-size", "3", "--gamma", "0", "--max-episodes",
                   "1000000000", "--save", folder / "policy.pt"});
  program.wait_for_output("episode ");
  program.press_ctrl_c();
  const Finished run = program.finish();
  INFO(run.output);
  CHECK(run.exit_code == 128 + SIGINT);
  CHECK_FALSE(run.left_processes);
  CHECK(read_file(folder / "policy.pt") == "old");
  CHECK(folder.entries() == 1);
}

}  // namespace
}  // namespace examples::testing
