#pragma once

#include <tensorcall/launch/launch_options.h>
#include <tensorcall/launch/posix.h>

namespace tensorcall::detail {

inline int job_rank(const LaunchOptions& options, int local_rank) {
  return options.node_rank * options.nproc_per_node + local_rank;
}

/// Watches this host's workers, which `children` has started, until all have ended.
/// Returns the job's exit code.
int supervise(Children& children, const LaunchOptions& options);

}  // namespace tensorcall::detail
