#pragma once

#include <string>

#include <tensorcall/base/durations.h>

namespace tensorcall {

/// A length of time. As a timeout, zero means unlimited.
using Duration = std::chrono::microseconds;

namespace detail {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
inline constexpr Deadline kNoDeadline = Deadline::max();

/// When a timeout that starts now runs out. A negative one is a UsageError.
Deadline deadline_after(Duration timeout);
/// The same, for a caller that has read the clock already.
Deadline deadline_after(Duration timeout, Clock::time_point now);

/// "250 ms", "60 s".
std::string to_text(Duration duration);

}  // namespace detail
}  // namespace tensorcall
