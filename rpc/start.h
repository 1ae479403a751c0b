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

}  // namespace tensorcall::detail
