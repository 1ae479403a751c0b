#pragma once

#include <c10/util/FunctionRef.h>

#include <tensorcall/agent/telemetry/monitor.h>
#include <tensorcall/rpc/connect.h>
#include <tensorcall/rpc/options.h>

// Options, with the environment's values and the defaults filled in. A UsageError names the option
// or variable at fault.

namespace tensorcall::detail {

std::optional<int> given_rank(const Options& options);
std::optional<int> given_world_size(const Options& options);

/// Refuses a dynamic group, which no process group can serve.
void require_fixed_size(const Options& options);

/// All but the worker's name.
GroupConfig resolve_group(const Options& options);
GroupConfig resolve_dynamic_group(const Options& options, Backend backend);
TransportConfig resolve_transport(const Options& options);
/// All but what the meeting gives. Also sets the level of the log, and makes the folder of a trace.
MonitorConfig prepare_monitoring(const Options& options);

/// Runs a step of start-up, and turns what c10d or the system throws into an Error that says where.
void explain_start_up(const std::string& where, c10::function_ref<void()> step);

}  // namespace tensorcall::detail
