#pragma once

#include <cstdint>

namespace tensorcall::detail {

/// What one worker has seen of the backward passes in a context. From it an optimizer tells a
/// mistake in the program from parameters that were just not used.
struct BackwardTraces {
  bool has_run = false;
  /// A gradient went no further than a computed tensor that had arrived outside any context.
  bool ended_at_result = false;
  /// A gradient went to the copy of a leaf that had arrived outside any context.
  bool ended_at_copy = false;
};

/// Throws a UsageError unless the context is open on this worker.
BackwardTraces backward_traces(uint64_t context);

}  // namespace tensorcall::detail
