// Whole runs of the example impala, with actors and learners that are really killed.

#include <csignal>
#include <string>
#include <vector>

#include <tensorcall/launch/posix.h>

#include "examples/impala_python.h"
#include "impala/network.h"
#include "impala/ppo.h"
#include "impala/tensor_file.h"
#include "support/files.h"

namespace examples::testing::impala_runs {
namespace {

using namespace tensorcall::test;
using Catch::Matchers::ContainsSubstring;

constexpr const char* kUnicycle = SOURCE_FOLDER "/examples/impala/unicycle.xml";
constexpr const char* kTestScore = R"(Solved in .*, and the test's is ([\d.]+))";

/// Where workers that are started one by one meet.
struct Meeting {
  tensorcall::detail::ReservedPort port;
  Command settings{"MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + std::to_string(port.number())};
};

/// The command of the learner in each language that this build has.
std::vector<Command> learners() {
  return {{IMPALA_PROGRAM, "--lead"},
#ifdef PYTHON_PROGRAM
          python_command("examples/impala/learner.py", {})
#endif
  };
}

Command with(Command command, const Command& flags) {
  command.insert(command.end(), flags.begin(), flags.end());
  return command;
}

/// A run that cannot finish before the test does.
Command endless(const Command& command) {
  return with(command,
              {"--target", "1000000", "--max-updates", "1000000000", "--log-interval", "1"});
}

int next_update(Program& learner) {
  return std::stoi(learner.next_match(R"(^update (\d+))"));
}

/// Writes the default model with `text` in place of `original`, and returns the path.
std::string changed_model(const ScratchFolder& folder, const std::string& original,
                          const std::string& text) {
  std::string model = read_file(kUnicycle);
  write_file(folder / "model.xml", model.replace(model.find(original), original.size(), text));
  return folder / "model.xml";
}

// Standing still scores 1,000, so the default target of 1,500 takes riding too.
TEST_CASE("impala learns to ride its unicycle", "[examples][dynamic_groups]") {
  const ScratchFolder folder;
  const Finished run = run_to_target({IMPALA_PROGRAM, "--save", folder / "policy.pt", "--curve",
                                      folder / "curve.csv", "--curve", folder / "curve.svg"});
  CHECK(run.figure(kTestScore) >= 1500);
  CHECK_THAT(run.output, !ContainsSubstring("lost the learner"));

  const auto rows = read_csv(folder / "curve.csv");
  CHECK(rows.front() == Command{"update", "steps", "mean_score"});
  CHECK(std::stod(rows.at(1).at(2)) < 100);
  CHECK(std::stod(rows.back().at(1)) == run.figure(R"(([\d,]+) steps in)"));
  CHECK(std::stod(rows.back().at(2)) >= 1500);
  CHECK_THAT(read_file(folder / "curve.svg"), ContainsSubstring("unicycle: mean score by update"));

#ifdef PYTHON_HAS_GYMNASIUM
  // Gymnasium starts its episodes with other noise than the run's own test did.
  CHECK(reached_figure(python_command("examples/impala/score.py", {folder / "policy.pt", "--model",
                                                                   kUnicycle, "--episodes", "10"}),
                       R"(Mean score ([\d.]+) over 10 episodes)") > 300);
#endif
}

#ifdef PYTHON_PROGRAM
TEST_CASE("impala's Python learner teaches a C++ actor to ride", "[examples][dynamic_groups]") {
  const ScratchFolder folder;
  const Meeting meeting;
  Program learner(with(learners().back(), {"--curve", folder / "curve.csv"}), meeting.settings);
  learner.next_match("waits for an actor");
  Program actor({IMPALA_PROGRAM, "--join"}, meeting.settings);
  const Finished trained = learner.finish();
  INFO(trained.output);
  REQUIRE(trained.exit_code == 0);
  CHECK(trained.figure(kTestScore) >= 1500);
  CHECK(std::stod(read_csv(folder / "curve.csv").back().at(1)) ==
        trained.figure(R"(([\d,]+) steps in)"));

  const Finished played = actor.finish();
  CHECK(played.exit_code == 0);
  CHECK_FALSE(played.left_processes);
}
#endif

TEST_CASE("impala loses its only actor, and goes on with a new one", "[examples][dynamic_groups]") {
  Program run(endless({IMPALA_PROGRAM, "--world-size", "2", "--model", kUnicycle}));
  const std::string invitation = run.next_match("To add an actor: (.*--model.*)");
  const std::string first = run.next_match(R"(^actor-.*-(\d+) joined)");
  next_update(run);
  REQUIRE(::kill(std::stoi(first), SIGKILL) == 0);
  run.next_match("-" + first + " was lost");

  {
    Program newcomer({"/bin/sh", "-c", "exec env " + invitation});
    run.next_match("-" + std::to_string(newcomer.id()) + " joined");
    for (int update = 0; update < 4; ++update) {  // What the first actor left makes two at most.
      next_update(run);
    }
  }
  run.press_ctrl_c();
  const Finished interrupted = run.finish();
  CHECK(interrupted.exit_code == 128 + SIGINT);
  CHECK_FALSE(interrupted.left_processes);
}

TEST_CASE("impala's learners resume from each other's checkpoints while an actor waits",
          "[examples][dynamic_groups]") {
  const ScratchFolder folder;
  const Meeting meeting;
  const Command saving{"--checkpoint", folder / "checkpoint", "--save-every", "2"};
  const auto saved_curve = [&] {
    return impala::read_tensors(folder / "checkpoint").at("progress.curve");
  };
  Program actor({IMPALA_PROGRAM, "--join"}, meeting.settings);
  actor.next_match("waits for a learner");

  at::Tensor curve = at::empty({0}, at::kDouble);
  for (const Command& command : learners()) {
    Program learner(with(endless(command), saving), meeting.settings);
    CHECK(next_update(learner) == curve.numel() + 1);
    next_update(learner);
    next_update(learner);  // The second update's checkpoint is written by now.

    Program stranger({IMPALA_PROGRAM, "--join", "--model",
                      changed_model(folder, R"("unicycle")", R"("stranger")")},
                     meeting.settings);
    const Finished refused = stranger.finish();
    CHECK(refused.exit_code == 1);
    CHECK_THAT(
        refused.output,
        ContainsSubstring("trains unicycle (observations: 7, actions: 1), and not stranger"));

    REQUIRE(::kill(learner.id(), SIGKILL) == 0);
    actor.next_match("lost the learner");
    REQUIRE(learner.finish().was_killed);
    REQUIRE(saved_curve().numel() >= curve.numel() + 2);
    CHECK(saved_curve().slice(0, 0, curve.numel()).equal(curve));
    curve = saved_curve();
  }

  const std::int64_t last = curve.numel() + 1;
  const Command one_more{"--target", "1000000", "--max-updates", std::to_string(last)};
  const Finished trained =
      Program(with(with(learners().front(), saving), one_more), meeting.settings).finish();
  INFO(trained.output);
  CHECK(trained.exit_code == 1);
  CHECK(trained.figure(R"(Resuming after update (\d+))") == last - 1);
  REQUIRE(trained.figure(R"(Not solved in ([\d,]+) updates)") == last);
  // Every learner has gone on with the weights and the optimizer of the one before it.
  const impala::Weights state = impala::read_tensors(folder / "checkpoint");
  CHECK(state.at("input.count").item<std::int64_t>() == 2048 * last);
  CHECK(state.at("adam.step.policy.log_std").item<std::int64_t>() == 64 * last);

  const Finished played = actor.finish();
  CHECK(played.exit_code == 0);
  CHECK_FALSE(played.left_processes);
}

TEST_CASE("impala names a bad flag, model or checkpoint", "[examples]") {
  const ScratchFolder folder;
  check_fails_with({IMPALA_PROGRAM, "--target", "0"}, 2, "--target must be a whole number");
  check_fails_with({IMPALA_PROGRAM, "--join", "--save", folder / "policy.pt"}, 2, "excludes");

  const auto check_model = [](const std::string& path, const std::string& cause) {
    check_fails_with({IMPALA_PROGRAM, "--model", path}, 1, "cannot use the model \"" + path, cause);
  };
  check_model(folder / "absent.xml", "No such file");
  check_model(changed_model(folder, "</mujoco>", ""), "MuJoCo refuses it");
  check_model(changed_model(folder, R"(type="slide")", ""), "its first three joints must be");
  check_model(changed_model(folder, R"(ref="1.2")", ""), "counts as fallen from the start");
  check_model(changed_model(folder, R"(<motor joint="axle" gear="30" ctrlrange="-1 1"/>)", ""),
              "no actuator");

  const Command resume{IMPALA_PROGRAM, "--lead", "--checkpoint", folder / "checkpoint"};
  write_file(folder / "checkpoint", "not a checkpoint");
  check_fails_with(resume, 1, "cannot resume from", "it is damaged");
  impala::write_tensors(folder / "checkpoint", impala::initial_weights({"hopper", 11, 3}));
  check_fails_with(resume, 1, "cannot resume from", "it has no tensor adam.");
  impala::write_tensors(folder / "checkpoint",
                        impala::Trainer({"hopper", 11, 3}, at::kCPU).state());
  check_fails_with(resume, 1, "cannot resume from", "it is for another model");
}

}  // namespace
}  // namespace examples::testing::impala_runs
