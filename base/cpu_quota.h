#pragma once

#include <optional>
#include <string>

namespace tensorcall::detail {

/// Returns how many cores' worth of time this process's cgroups allow it, if they set a limit.
/// /proc and /sys are looked for under `root`.
std::optional<double> cpu_quota(const std::string& root = "");

/// Returns how many cores the affinity mask lets this process run on.
int usable_cores();

}  // namespace tensorcall::detail
