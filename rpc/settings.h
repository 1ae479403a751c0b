#pragma once

#include <tensorcall/agent/telemetry/monitor.h>
#include <tensorcall/rpc/connect.h>
#include <tensorcall/rpc/options.h>

// Options, with the environment's values and the defaults filled in. A UsageError names the option
// or variable at fault.

namespace tensorcall::detail {

std::optional<int> given_rank(const Options& options);
std::optional<int> given_world_size(const Options& options);

/// For whatever uses a process group.
void require_fixed_size(const Options& options);

/// All but the worker's name.
GroupConfig resolve_group(const Options& options);
GroupConfig resolve_dynamic_group(const Options& options, Backend backend);
TransportConfig resolve_transport(const Options& options);
/// All but what the meeting gives. Also sets the level of the log, and makes the folder of a trace.
MonitorConfig prepare_monitoring(const Options& options);

}  // namespace tensorcall::detail
