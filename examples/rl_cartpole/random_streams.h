#pragma once

#include <cstdint>
#include <random>

namespace cartpole {

enum class Draws : std::uint8_t { StartStates, Actions };

/// Each observer has streams of its own, so the order in which calls arrive changes no result.
inline std::mt19937 random_stream(std::uint32_t seed, int observer, Draws draws) {
  std::seed_seq words{seed, static_cast<std::uint32_t>(observer),
                      static_cast<std::uint32_t>(draws)};
  return std::mt19937(words);
}

}  // namespace cartpole
