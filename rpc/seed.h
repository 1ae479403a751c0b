#pragma once

#include <cstdint>

namespace tensorcall {

class Registry;

/// Seeds libtorch's default generators on every worker of the group, and returns once all are
/// seeded. One worker calls it. Rank 0 gets `seed` itself, and each other rank a seed of its own
/// that follows from it, so that no two workers draw the same numbers.
void manual_seed(uint64_t seed);

namespace detail {

void add_seeding(Registry& registry);

}  // namespace detail
}  // namespace tensorcall
