#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "common/command_line.h"

namespace cartpole {

struct Flags : examples::CommonFlags {
  double gamma = 0.99;
  int log_interval = 10;
  int min_episodes = 1;
  int max_episodes = 1000;
  bool split_policy = false;
  bool graph_per_step = false;
  bool batch = false;
  bool elastic = false;
  bool lead = false;
  bool join = false;
  std::optional<std::filesystem::path> save;
  std::vector<std::filesystem::path> curves;

  [[nodiscard]] int observers() const { return world_size - 1; }
  /// Where --split-policy puts the output layer. The hidden one is on rank 1.
  [[nodiscard]] int output_rank() const { return 2 % world_size; }
};

/// The command line that fills in `flags`.
examples::CommandLine command_line(Flags& flags);

}  // namespace cartpole
