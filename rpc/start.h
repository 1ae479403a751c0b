#pragma once

#include <functional>
#include <memory>

#include <tensorcall/rpc/rpc.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

using TransportWrapper = std::function<std::unique_ptr<Transport>(std::unique_ptr<Transport>)>;

/// `init_rpc`, with a layer of one's own between the agent and its transport.
Agent start_agent(const std::string& name, const Registry& registry, const Options& options,
                  const TransportWrapper& wrap);

/// Starts one of a fixed group's `workers` over a transport that already reaches the others.
Agent start_agent_over(std::unique_ptr<Transport> transport, const std::vector<WorkerInfo>& workers,
                       Rank rank, const Registry& registry, const Options& options);

}  // namespace tensorcall::detail
