#include <utility>

#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/runtime/live_agents.h>
#include <tensorcall/agent/runtime/scope.h>

namespace tensorcall::detail {

CallScope& current_scope() {
  thread_local CallScope scope;
  if (scope.agent && scope.agent->fork_guard().inherited()) [[unlikely]] {
    scope = {};
  }
  return scope;
}

CallScope exchange_scope(CallScope scope) {
  return std::exchange(current_scope(), std::move(scope));
}

CallScope scope_for(std::shared_ptr<AgentCore> agent) {
  const CallScope& current = current_scope();
  if (current.agent == agent) {
    return current;
  }
  CallScope scope;
  scope.agent = std::move(agent);
  return scope;
}

std::shared_ptr<AgentCore> scope_agent() {
  const auto& agent = current_scope().agent;
  return agent ? agent : oldest_live_agent();
}

}  // namespace tensorcall::detail
