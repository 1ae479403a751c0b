#pragma once

#include <functional>
#include <memory>

#include <c10/util/FunctionRef.h>

#include <tensorcall/rpc/rpc.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

/// Runs a step of start-up, and turns what c10d or the system throws into an Error that says where.
void explain_start_up(const std::string& where, c10::function_ref<void()> step);

using TransportWrapper = std::function<std::unique_ptr<Transport>(std::unique_ptr<Transport>)>;

/// `init_rpc`, with a layer of one's own between the agent and its transport.
Agent start_agent(const std::string& name, const Registry& registry, const Options& options,
                  const TransportWrapper& wrap);

}  // namespace tensorcall::detail
