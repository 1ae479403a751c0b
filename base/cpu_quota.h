#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace tensorcall::detail {

/// Returns how many cores' worth of time this process's cgroups allow it, if they set a limit.
/// /proc and /sys are looked for under `root`.
std::optional<double> cpu_quota(const std::string& root = "");

/// Returns how many cores the affinity mask lets this process run on.
int usable_cores();

/// A spinning thread yields, so on a core that others want it costs them little. But it uses up a
/// cgroup's quota on any idle core, and the whole group is then stopped for the rest of the period.
bool has_time_to_spin();

/// A yield that takes this long went to a thread that computes, which a sleeper would have
/// preempted.
inline constexpr std::chrono::milliseconds kCoreTaken{1};

}  // namespace tensorcall::detail
