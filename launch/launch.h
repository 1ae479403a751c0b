// Starts a job's workers on this host, as torchrun does.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace tensorcall {

struct LaunchOptions {
  /// Workers on each host.
  int nproc_per_node = 1;
  /// Hosts in the job. Each runs a launcher of its own.
  int nnodes = 1;
  /// Which of them this is, from 0.
  int node_rank = 0;
  /// Where rank 0 can be reached. Empty means loopback, which serves one host only.
  std::string master_addr = {};
  /// Rank 0's port. 0 means a free one on one host, and 29500 on several.
  int master_port = 0;
  /// A file that holds the job's token, which then replaces any in the environment. With neither, a
  /// job on one host gets a fresh token.
  std::string token_file = {};
  /// Each worker's OMP_NUM_THREADS. 0 keeps a value that is set, or else shares out the cores.
  int threads_per_worker = 0;
  /// Puts "[rank N] " before each line of output. Workers then write to pipes, not the terminal.
  bool prefix_output = false;
  /// How long workers that were asked to stop have before they are killed.
  std::chrono::milliseconds grace_period = std::chrono::seconds(5);
  /// For a dynamic group that rank 0 leads: the job ends with rank 0, and with its exit code. Any
  /// other worker that fails is named, and the rest run on.
  bool elastic = false;
};

/// Runs `command` once for each of this host's ranks, and waits. When a worker fails, names it on
/// standard error and stops the rest. Forwards signals meanwhile, so only one call may run at a
/// time.
///
/// Returns 0, the first failed worker's exit code, or 128 plus the signal that killed that worker
/// or stopped the launcher. Throws UsageError for bad options or a program that cannot be run.
int launch(const LaunchOptions& options, const std::vector<std::string>& command);

/// Lets a program start its own workers. `argv` is main's.
///
///     if (auto code = tensorcall::spawn_workers(2, argv)) return *code;
///
/// In a process that a launcher has given a rank, returns nothing. In any other, launches this
/// program `world_size` times and returns the job's exit code.
std::optional<int> spawn_workers(int world_size, char** argv);
/// The same, with all of the launcher's options.
std::optional<int> spawn_workers(const LaunchOptions& options, char** argv);

}  // namespace tensorcall
