#pragma once

#include <cstdint>

namespace cartpole {

/// What the observers achieved in one episode.
struct Episode {
  double reward = 0;          ///< The mean over the observers of their total rewards.
  std::uint64_t steps = 0;    ///< The sum over the observers.
  std::uint64_t batches = 0;  ///< How many batches chose the actions, with --batch.
};

}  // namespace cartpole
