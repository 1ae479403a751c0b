#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <fcntl.h>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <tensorcall/base/system.h>

#include "support/files.h"
#include "support/program.h"

namespace {

using namespace tensorcall::test;
namespace detail = tensorcall::detail;
using Lines = std::vector<std::string>;

// Runs a command in a clean environment. Every process that it starts inherits the output pipe,
// so finish() returns only once none is left; the workers here sleep past the test's time-out.
class ShellJob {
 public:
  explicit ShellJob(const std::string& command)
      : program_({"/bin/sh", "-c", "exec env -i PATH=\"$PATH\" " + command}) {}

  std::string next_line() {
    ++lines_read_;
    return program_.next_match("^.*$");
  }

  void send(int signal) const { REQUIRE(::kill(program_.id(), signal) == 0); }

  /// Checks the exit code, which is minus the signal if one killed it. Returns the lines not yet
  /// read, sorted.
  Lines finish(int expected_code) {
    const Finished run = program_.finish();
    Lines lines;
    std::istringstream output(run.output);
    for (std::string line; std::getline(output, line);) {
      lines.push_back(line);
    }
    CAPTURE(lines);
    CHECK((run.was_killed ? 128 - run.exit_code : run.exit_code) == expected_code);
    lines.erase(lines.begin(), lines.begin() + lines_read_);
    std::ranges::sort(lines);
    return lines;
  }

 private:
  Program program_;
  int lines_read_ = 0;
};

ShellJob launch_script(const std::string& flags, const std::string& script,
                       const std::string& variables = "") {
  return ShellJob(variables + " '" LAUNCHER_PATH "' " + flags + " sh -c '" + script + "'");
}

}  // namespace

TEST_CASE("Workers on a later host get torchrun's variables", "[launch]") {
  const std::string flags =
      GENERATE("--nproc-per-node 2 --nnodes 3 --node-rank 1 --master-addr head --master-port 77",
               "--nproc_per_node=2 --nnodes=3 --node_rank=1 --master_addr=head --master_port=77");
  auto job = launch_script(flags,
                           "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK "
                           "$MASTER_ADDR:$MASTER_PORT ${TENSORCALL_TOKEN-none}");
  CHECK(job.finish(0) == Lines{"2/6 0/2 1 head:77 none", "3/6 1/2 1 head:77 none"});
}

TEST_CASE("Space and line ends are ignored around the launcher's values, and not the program's",
          "[launch]") {
  CHECK(launch_script("--nnodes '010 ' --node-rank='1\r' --master-addr 'head\r' '--elastic\r' "
                      "--master-port ' 77' --grace-period '0.5\r'",
                      "echo $RANK/$WORLD_SIZE $MASTER_ADDR:$MASTER_PORT")
            .finish(0) == Lines{"1/10 head:77"});
  CHECK(ShellJob("'" LAUNCHER_PATH "' -- printf '[%s]' ' a '").finish(0) == Lines{"[ a ]"});
}

TEST_CASE("A job on one host shares a fresh token, unless it has one", "[launch][authentication]") {
  const std::string script = "echo $TENSORCALL_TOKEN";
  const auto first = launch_script("--nproc-per-node 2", script).finish(0);
  CHECK(first.at(0).size() == 64);
  CHECK(first.at(0) == first.at(1));
  CHECK(launch_script("", script).finish(0).at(0) != first.at(0));
  CHECK(launch_script("", script, "TENSORCALL_TOKEN=mine").finish(0) == Lines{"mine"});
  CHECK(launch_script("", "echo ${TENSORCALL_TOKEN-none}", "TENSORCALL_TOKEN_FILE=/run/token")
            .finish(0) == Lines{"none"});
}

TEST_CASE("A token file replaces the environment's token, on any number of hosts",
          "[launch][authentication]") {
  const ScratchFolder folder;
  const std::string name = "token";
  const auto run = [&](const std::string& flags) {
    return launch_script(flags + " --token-file " + name,
                         "cd /; echo $(cat $TENSORCALL_TOKEN_FILE)/$TENSORCALL_TOKEN",
                         "TENSORCALL_TOKEN=stale env -C '" + folder / "." + "'");
  };
  std::ofstream(folder / name) << "\n";
  CHECK(run("").finish(2) == Lines{"tensorcall-run: the token file " + name + " is empty"});
  std::ofstream(folder / name) << "secret\n";
  CHECK(run("").finish(0) == Lines{"secret/"});
  CHECK(run("--nnodes 2 --master-addr head").finish(0) == Lines{"secret/"});
}

TEST_CASE("Workers share out the cores, unless told otherwise", "[launch]") {
  const std::string script = "echo $OMP_NUM_THREADS";
  const auto cores = ShellJob("nproc").finish(0);
  CHECK(launch_script("", script).finish(0) == cores);
  CHECK(launch_script("--nproc-per-node " + cores.at(0), script).finish(0).at(0) == "1");
  CHECK(launch_script("", script, "OMP_NUM_THREADS=7").finish(0) == Lines{"7"});
  CHECK(launch_script("--threads-per-worker 3", script, "OMP_NUM_THREADS=7").finish(0) ==
        Lines{"3"});
}

TEST_CASE("Output is prefixed line by line, to the last unfinished one", "[launch]") {
  auto job = launch_script("--nproc-per-node 2 --prefix-output", "printf a; echo b >&2; printf c");
  CHECK(job.finish(0) == Lines{"[rank 0] ac", "[rank 0] b", "[rank 1] ac", "[rank 1] b"});
  CHECK(launch_script("--nproc-per-node 2 --prefix-output", "seq 30000").finish(0).size() == 60000);
}

TEST_CASE("Arguments after the program are the program's", "[launch]") {
  CHECK(ShellJob("'" LAUNCHER_PATH "' echo a --nnodes 2 -- --help").finish(0) ==
        Lines{"a --nnodes 2 -- --help"});
}

TEST_CASE("An elastic job outlives every rank but 0, and ends with that one", "[launch]") {
  auto job = launch_script("--nproc-per-node 3 --elastic --grace-period 0",
                           "[ $RANK = 1 ] && exit 7; [ $RANK = 2 ] && exec sleep 100; "
                           "trap \"exit 0\" USR1; echo $$; while :; do sleep 0.01; done");
  Lines lines{job.next_line(), job.next_line()};
  std::ranges::sort(lines);
  CHECK(lines[1] == "tensorcall: rank 1 exited with code 7");
  REQUIRE(::kill(std::stoi(lines[0]), SIGUSR1) == 0);
  CHECK(job.finish(0) == Lines{"tensorcall: killing the workers that did not stop in time",
                               "tensorcall: rank 2 was killed by signal 9 (Killed)"});
  CHECK(launch_script("--nproc-per-node 2 --elastic", "[ $RANK = 0 ] && exit 7; exec sleep 100")
            .finish(7) ==
        Lines{"tensorcall: rank 0 exited with code 7; stopping the other workers"});
}

TEST_CASE("The first failure is named, stops the rest and gives the exit code", "[launch]") {
  CHECK(launch_script("--nproc-per-node 3", "[ $RANK = 1 ] && exit 7; exec sleep 100").finish(7) ==
        Lines{"tensorcall: rank 1 exited with code 7; stopping the other workers"});
  CHECK(launch_script("", "kill -9 $$").finish(128 + SIGKILL) ==
        Lines{"tensorcall: rank 0 was killed by signal 9 (Killed)"});
}

TEST_CASE("No worker or grandchild outlives a signalled launcher", "[launch]") {
  const int signal = GENERATE(SIGINT, SIGTERM, SIGHUP, SIGKILL);
  auto job = launch_script("--nproc-per-node 2", "sleep 100 & echo up; exec sleep 100");
  REQUIRE(job.next_line() == "up");
  REQUIRE(job.next_line() == "up");
  job.send(signal);
  CHECK(job.finish(signal == SIGKILL ? -SIGKILL : 128 + signal).empty());
}

TEST_CASE("A worker that ignores the request to stop is killed", "[launch]") {
  auto job = launch_script("--grace-period 0.1", "trap \"\" TERM; echo up; exec sleep 100");
  REQUIRE(job.next_line() == "up");
  job.send(SIGTERM);
  CHECK(job.finish(128 + SIGTERM) ==
        Lines{"tensorcall: killing the workers that did not stop in time"});
}

TEST_CASE("A user signal reaches the workers and does not fail the job", "[launch]") {
  auto job = launch_script("",
                           "trap \"echo got; exit 0\" USR1; "
                           "(trap \"\" USR1; echo up; exec sleep 100) & wait");
  REQUIRE(job.next_line() == "up");
  job.send(SIGUSR1);
  CHECK(job.finish(0) == Lines{"got"});
}

TEST_CASE("A launcher that inherits a blocked SIGCHLD still sees its workers end", "[launch]") {
  CHECK(launch_script("", "sleep 0.1; echo done", "env --block-signal=CHLD").finish(0) ==
        Lines{"done"});
}

TEST_CASE("Bad launcher flags are explained", "[launch]") {
  const auto [arguments, message] = GENERATE(table<std::string, std::string>({
      {"", "there is no program to launch"},
      {"--nproc-per-node 0 true", "nproc_per_node must be at least 1, not 0"},
      {"--node-rank 1 true", "node_rank must be at most 0, not 1"},
      {"--master-port 70000 true", "master_port must be at most 65535, not 70000"},
      {"--nnodes 2 true", "a job on several hosts needs master_addr, the address of node 0"},
      {"--nnodes '2\x1b' true", R"(--nnodes must be an integer, not '2\x1b')"},
      {"--grace-period nan true",
       "--grace-period must be a number of seconds from 0 to 86400, not 'nan'"},
      {"--nprocs 2 true", "unknown flag --nprocs; see --help"},
      {"--token=secret true",
       "anyone on a host can read a command line, so a token comes from --token-file or "
       "TENSORCALL_TOKEN"},
      {"--token-file absent true", "cannot read the token file absent: No such file or directory"},
      {"--token-file / true", "the token file / is not a regular file"},
      {"./absent", "cannot run ./absent: No such file or directory"},
  }));
  CHECK(ShellJob("'" LAUNCHER_PATH "' " + arguments).finish(2) ==
        Lines{"tensorcall-run: " + message});
}

TEST_CASE("A program spawns its own workers only when it has no rank", "[launch]") {
  const std::string command = "'" SELF_SPAWNING_PATH "' 'a b'";
  CHECK(ShellJob(command).finish(0) == Lines{"0 a b reserved usable", "1 a b"});
  CHECK(ShellJob("RANK=5 " + command).finish(0) == Lines{"5 a b"});
  CHECK(ShellJob("OMPI_COMM_WORLD_RANK=3 " + command).finish(0) == Lines{"3 a b"});
}

TEST_CASE("A program spawns its workers in a shell from srun --pty, and not in a task",
          "[launch]") {
  const Lines spawned{"0 x reserved usable", "1 x"};
  const std::string program = "'" SELF_SPAWNING_PATH "' x";
  const std::string step = "SLURM_PTY_PORT=4000 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=";
  const auto as_task = [](const std::string& command) {
    return " bash -c \"export SLURM_TASK_PID=\\$\\$; " + command + "\"";
  };
  const auto in_script = as_task(program + "; true");
  const auto is_one_rank = [](const Lines& lines) { return lines.size() == 1; };

  CHECK(ShellJob(step + "1" + in_script).finish(0) == spawned);
  CHECK(ShellJob(step + "1 PMI_RANK=0 PMI_SIZE=1" + in_script).finish(0) == spawned);
  // Launchers that are started in that shell pass its variables on.
  CHECK(is_one_rank(ShellJob(step + "1" + as_task("exec " + program)).finish(0)));
  CHECK(is_one_rank(ShellJob(step + "4" + in_script).finish(0)));
  CHECK(is_one_rank(ShellJob(step + "1 PMI_RANK=0 PMI_SIZE=4" + in_script).finish(0)));
  CHECK(is_one_rank(ShellJob(step + "1 RANK=0 WORLD_SIZE=1" + in_script).finish(0)));

  // In a step of several tasks, the shell is known by its terminal and its job control.
  const detail::Descriptor terminal(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  std::array<char, 64> name{};
  REQUIRE(::unlockpt(terminal.get()) == 0);
  REQUIRE(::ptsname_r(terminal.get(), name.data(), name.size()) == 0);
  const std::string on_terminal = step + "4 <" + name.data() + " setsid --wait --ctty";
  CHECK(ShellJob(on_terminal + as_task("set -m; " + program + "; true")).finish(0) == spawned);
  CHECK(is_one_rank(ShellJob(on_terminal + in_script).finish(0)));
}
