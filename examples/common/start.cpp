#include "common/start.h"

#include <cstdlib>
#include <exception>
#include <iostream>

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <tensorcall/base/environment.h>
#include <tensorcall/base/error.h>
#include <tensorcall/launch/launch.h>

namespace examples {

int start(CommandLine command_line, int argc, char** argv, const Work& work, const Spawn& spawn) {
  if (const auto code = command_line.parse(argc, argv)) {
    return *code;
  }
  const CommonFlags& flags = command_line.common();
  std::string speaker = command_line.program();
  try {
    if (const auto code = spawn ? spawn() : tensorcall::spawn_workers(flags.world_size, argv)) {
      return *code;
    }
    const int rank = tensorcall::rank_from_environment().value_or(0);
    if (tensorcall::rank_from_environment()) {
      speaker += " (rank " + std::to_string(rank) + ")";
    }
    tensorcall::Options options;
    options.rank = rank;
    options.world_size = flags.world_size;

    at::manual_seed(flags.seed);
    // The workers share the cores, and the models are too small to gain from more threads.
    at::set_num_threads(1);
    return work(rank, options) ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    // The text may be a peer's. The workers share one terminal, so the line is written whole.
    std::cerr << speaker + ": " + tensorcall::printable(error.what()) + "\n";
    return EXIT_FAILURE;
  }
}

void seed_for_rank(std::uint32_t seed, int rank) {
  at::manual_seed(seed + 1'000'003U * rank);
}

}  // namespace examples
