#pragma once

#include <memory>

// The agents of this process that are running. Those left when it exits are frozen.

namespace tensorcall::detail {

class AgentCore;

void add_live_agent(std::shared_ptr<AgentCore> agent);
void remove_live_agent(const AgentCore& agent);
/// Throws a UsageError if there is none.
std::shared_ptr<AgentCore> oldest_live_agent();

}  // namespace tensorcall::detail
