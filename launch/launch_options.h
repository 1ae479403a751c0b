#pragma once

#include <chrono>
#include <string>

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

}  // namespace tensorcall
