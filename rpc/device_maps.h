#pragma once

#include <tensorcall/rpc/agent_core.h>

// A map names devices of another worker, and only that one can tell whether it has them.

namespace tensorcall::detail {

/// Lets peers ask that of this worker.
void add_device_map_check(Registry& registry);

/// Throws a UsageError if a member lacks a device that the agent's map for it names, or a fixed
/// group lacks the member. One who joins a dynamic group later is asked by the first call.
void check_device_maps(const std::shared_ptr<AgentCore>& agent, Duration timeout);

}  // namespace tensorcall::detail
