#pragma once

#include <string>
#include <vector>

#include <c10/util/FunctionRef.h>

#include <tensorcall/agent/agent.h>
#include <tensorcall/rpc/rpc.h>
#include <tensorcall/transport/connect.h>

// What the ways of starting have in common.

namespace tensorcall::detail {

/// Runs a step of start-up, and turns what c10d or the system throws into an Error that says where.
void explain_start_up(const std::string& where, c10::function_ref<void()> step);

/// What the options alone decide. It comes before the meeting, since starting a device takes long.
AgentConfig prepare_agent(const Options& options, std::shared_ptr<BufferPool> buffers);

/// Joins the layers of a fixed group's member over a connected transport, and starts serving.
Agent assemble_agent(const std::vector<Member>& members, Rank rank, const Registry& registry,
                     AgentConfig config, Connection connection, Duration startup_timeout);

}  // namespace tensorcall::detail
