// rl_cartpole --elastic, with observers that are really killed, frozen and started by hand.

#include <csignal>
#include <string>
#include <vector>

#include <tensorcall/launch/posix.h>

#include "catch_and_torch.h"
#include "support/program.h"

#if TENSORCALL_WITH_TENSORPIPE
namespace examples::testing::elastic {
namespace {

using namespace tensorcall::test;
using Catch::Matchers::ContainsSubstring;

// With no regard for later rewards it never learns, so it cannot finish before the test does.
std::vector<std::string> endless_run(std::vector<std::string> flags) {
  flags.insert(flags.begin(),
               {CARTPOLE_PROGRAM, "--elastic", "--gamma", "0", "--max-episodes", "1000000000"});
  return flags;
}

/// The command that the agent prints for starting another observer.
std::vector<std::string> invitation_of(Program& run) {
  return {"/bin/sh", "-c", "exec env " + run.next_match("To add an observer: (.*)")};
}

pid_t next_to_join(Program& run) {
  return std::stoi(run.next_match(R"(^observer-.*-(\d+) joined)"));
}

/// Returns how many observers are left.
std::string loss_of(pid_t observer, Program& run) {
  return run.next_match("-" + std::to_string(observer) + R"( was lost, which makes (\d+))");
}

TEST_CASE("An elastic run loses all its observers, and a new one solves CartPole",
          "[examples][dynamic_groups]") {
  Program run({CARTPOLE_PROGRAM, "--elastic", "--min-episodes", "200"});
  const auto invitation = invitation_of(run);
  const pid_t first = next_to_join(run);
  run.next_match("^episode ");
  REQUIRE(::kill(first, SIGKILL) == 0);
  CHECK(loss_of(first, run) == "0");

  Program newcomer(invitation);
  CHECK(next_to_join(run) == newcomer.id());
  const Finished observed = newcomer.finish();
  const Finished trained = run.finish();
  INFO(trained.output << observed.output);
  CHECK(observed.exit_code == 0);
  CHECK(trained.exit_code == 0);
  CHECK_THAT(trained.output,
             ContainsSubstring("rank 1 was killed by signal 9") && ContainsSubstring("Solved in"));
  CHECK_FALSE(trained.left_processes);
}

TEST_CASE("A batched elastic run goes on while observers are killed, frozen and added",
          "[examples][batch][heartbeats][dynamic_groups]") {
  Program run(endless_run({"--batch", "--world-size", "3"}), {"TENSORCALL_HEARTBEAT_TIMEOUT=3"});
  const auto invitation = invitation_of(run);
  const pid_t killed = next_to_join(run);
  const pid_t frozen = next_to_join(run);
  run.next_match("^episode ");
  REQUIRE(::kill(killed, SIGKILL) == 0);
  CHECK(loss_of(killed, run) == "1");
  run.next_match("^episode ");

  Program newcomer(invitation, {"TENSORCALL_HEARTBEAT_TIMEOUT=3"});
  CHECK(next_to_join(run) == newcomer.id());
  REQUIRE(::kill(frozen, SIGSTOP) == 0);
  CHECK(loss_of(frozen, run) == "1");
  run.next_match("^episode ");

  REQUIRE(::kill(frozen, SIGKILL) == 0);
  run.press_ctrl_c();
  const Finished orphaned = newcomer.finish();
  CHECK(orphaned.exit_code == 1);
  CHECK_THAT(orphaned.output, ContainsSubstring("lost the agent"));
  const Finished interrupted = run.finish();
  CHECK(interrupted.exit_code == 128 + SIGINT);
  CHECK_FALSE(interrupted.left_processes);
}

TEST_CASE("An elastic run needs no spawner, and its observer may come first",
          "[examples][dynamic_groups]") {
  const tensorcall::detail::ReservedPort port;
  const std::vector<std::string> settings{"MASTER_ADDR=127.0.0.1",
                                          "MASTER_PORT=" + std::to_string(port.number())};
  Program observer({CARTPOLE_PROGRAM, "--join"}, settings);
  observer.next_match("waits for the agent");
  const Finished agent =
      Program({CARTPOLE_PROGRAM, "--lead", "--max-episodes", "3"}, settings).finish();
  CHECK_THAT(agent.output, ContainsSubstring("Not solved in 3 episodes"));
  CHECK(observer.finish().exit_code == 0);
}

}  // namespace
}  // namespace examples::testing::elastic
#endif
