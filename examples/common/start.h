#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include <tensorcall/rpc/rpc.h>

#include "common/command_line.h"

namespace examples {

/// One worker's part. `options` has its rank and the world size. Returns whether all went well,
/// which on rank 0 includes reaching the example's target.
using Work = std::function<bool(int rank, const tensorcall::Options& options)>;

/// Takes the place of `tensorcall::spawn_workers`, once the flags are parsed.
using Spawn = std::function<std::optional<int>()>;

/// The body of an example's `main`. Parses the flags and, unless a launcher has given this process
/// a rank, starts one copy of the program for each rank. Each runs `work`, with libtorch seeded and
/// on one thread.
///
/// Returns the exit code: 0, or 1 if `work` returns false or throws, or 2 for bad flags.
int start(CommandLine command_line, int argc, char** argv, const Work& work,
          const Spawn& spawn = {});

/// `start` seeds all workers alike. This seeds libtorch anew, for one that draws data of its own.
void seed_for_rank(std::uint32_t seed, int rank);

}  // namespace examples
