#pragma once

#include <optional>

#include <tensorcall/base/time.h>

/// The call that the running handler, or a continuation of it, serves.
namespace tensorcall::this_call {

/// Whether nobody waits for the result any more: the caller cancelled or was lost, the deadline has
/// passed, or this worker is stopping at once. False outside a handler.
bool cancelled();

/// Throws a CancelledError if `cancelled()`.
void throw_if_cancelled();

/// Returns zero once the deadline has passed, and nothing if the call has no deadline.
std::optional<Duration> time_left();

}  // namespace tensorcall::this_call
