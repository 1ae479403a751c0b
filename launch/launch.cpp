#include <algorithm>
#include <climits>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include <tensorcall/base/auth.h>
#include <tensorcall/base/cpu_quota.h>
#include <tensorcall/base/environment.h>
#include <tensorcall/base/error.h>
#include <tensorcall/launch/launch.h>
#include <tensorcall/launch/posix.h>
#include <tensorcall/launch/supervisor.h>

namespace tensorcall {
namespace {

constexpr int kTorchrunPort = 29500;
constexpr int kHighestPort = 65535;

void require_range(const std::string& name, int value, int lowest, int highest = INT_MAX) {
  if (value < lowest || value > highest) {
    const auto bound = value < lowest ? "at least " + std::to_string(lowest)
                                      : "at most " + std::to_string(highest);
    throw UsageError(name + " must be " + bound + ", not " + std::to_string(value));
  }
}

void validate(const LaunchOptions& options) {
  require_range("nproc_per_node", options.nproc_per_node, 1);
  require_range("nnodes", options.nnodes, 1, INT_MAX / options.nproc_per_node);
  require_range("node_rank", options.node_rank, 0, options.nnodes - 1);
  require_range("master_port", options.master_port, 0, kHighestPort);
  require_range("threads_per_worker", options.threads_per_worker, 0);
  if (options.grace_period.count() < 0) {
    throw UsageError("grace_period must not be negative");
  }
  if (options.nnodes > 1 && options.master_addr.empty()) {
    throw UsageError("a job on several hosts needs master_addr, the address of node 0");
  }
}

// Each worker reads the file for itself, so a pipe would serve only the first.
std::string checked_token_file(const std::string& path) {
  std::error_code error;
  const auto status = std::filesystem::status(path, error);
  if (!error && !std::filesystem::is_regular_file(status)) {
    throw UsageError("the token file " + path + " is not a regular file");
  }
  detail::read_token_file(path);
  return std::filesystem::absolute(path);
}

// What is the same for all of this host's workers.
detail::Variables job_variables(const LaunchOptions& options, int port) {
  detail::Variables variables = {
      {"MASTER_ADDR", options.master_addr.empty() ? "127.0.0.1" : options.master_addr},
      {"MASTER_PORT", std::to_string(port)},
      {"WORLD_SIZE", std::to_string(options.nnodes * options.nproc_per_node)},
      {"LOCAL_WORLD_SIZE", std::to_string(options.nproc_per_node)},
      {"GROUP_RANK", std::to_string(options.node_rank)},
      {"GROUP_WORLD_SIZE", std::to_string(options.nnodes)},
      // Rank 0 hosts the store, even if this launcher itself runs under torchrun.
      {"TORCHELASTIC_USE_AGENT_STORE", "False"},
  };
  if (options.threads_per_worker > 0) {
    variables["OMP_NUM_THREADS"] = std::to_string(options.threads_per_worker);
  } else if (!detail::env_string("OMP_NUM_THREADS")) {
    variables["OMP_NUM_THREADS"] =
        std::to_string(std::max(1, detail::usable_cores() / options.nproc_per_node));
  }
  if (!options.token_file.empty()) {
    variables["TENSORCALL_TOKEN_FILE"] = checked_token_file(options.token_file);
    variables["TENSORCALL_TOKEN"] = "";  // Counts as unset. Otherwise it would win over the file.
  } else if (options.nnodes == 1 && !detail::env_string("TENSORCALL_TOKEN") &&
             !detail::env_string("TENSORCALL_TOKEN_FILE")) {
    variables["TENSORCALL_TOKEN"] = detail::random_nonce() + detail::random_nonce();
  }
  return variables;
}

}  // namespace

int launch(const LaunchOptions& options, const std::vector<std::string>& command) {
  validate(options);
  if (command.empty()) {
    throw UsageError("there is no program to launch");
  }

  std::optional<detail::ReservedPort> reserved;
  int port = options.master_port;
  if (port == 0) {
    port = options.nnodes == 1 ? reserved.emplace().number() : kTorchrunPort;
  }
  auto variables = job_variables(options, port);

  std::fflush(nullptr);  // What this process has printed comes before what the workers print.
  detail::Children children;
  for (int local_rank = 0; local_rank < options.nproc_per_node; ++local_rank) {
    variables["LOCAL_RANK"] = std::to_string(local_rank);
    variables["RANK"] = std::to_string(detail::job_rank(options, local_rank));
    children.start(command, variables, options.prefix_output);
  }
  return detail::supervise(children, options);
}

std::optional<int> spawn_workers(int world_size, char** argv) {
  return spawn_workers({.nproc_per_node = world_size}, argv);
}

std::optional<int> spawn_workers(const LaunchOptions& options, char** argv) {
  if (rank_from_environment()) {
    return std::nullopt;
  }
  require_range("the world size", options.nproc_per_node, 1);
  if (argv == nullptr || argv[0] == nullptr) {
    throw UsageError("spawn_workers needs main's argv");
  }
  std::vector<std::string> command = {detail::own_program(argv[0])};
  for (char** argument = argv + 1; *argument != nullptr; ++argument) {
    command.emplace_back(*argument);
  }
  return launch(options, command);
}

}  // namespace tensorcall
