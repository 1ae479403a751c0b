#pragma once

#include <string>

// Only durations and clocks are needed. In libstdc++, <chrono> also brings <format> and the
// calendar, which take longer to parse than all of tensorcall's headers together.
#if __has_include(<bits/chrono.h>)
#include <bits/chrono.h>
#else
#include <chrono>
#endif

namespace tensorcall {

/// A length of time. As a timeout, zero means unlimited.
using Duration = std::chrono::microseconds;

namespace detail {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
inline constexpr Deadline kNoDeadline = Deadline::max();

/// Returns when a timeout that starts now runs out. A negative one is a UsageError.
Deadline deadline_after(Duration timeout);
/// This overload is for a caller that has read the clock already.
Deadline deadline_after(Duration timeout, Clock::time_point now);

/// Returns a text such as "250 ms" or "60 s".
std::string to_text(Duration duration);

}  // namespace detail
}  // namespace tensorcall
