#include <utility>

#include <c10/core/GradMode.h>

#include <tensorcall/agent/live_agents.h>
#include <tensorcall/agent/scope.h>

namespace tensorcall::detail {

CallScope& current_scope() {
  thread_local CallScope scope;
  scope.grad_enabled = c10::GradMode::is_enabled();
  return scope;
}

CallScope exchange_scope(CallScope scope) {
  CallScope& current = current_scope();
  c10::GradMode::set_enabled(scope.grad_enabled);
  return std::exchange(current, std::move(scope));
}

CallScope scope_for(std::shared_ptr<AgentCore> agent) {
  const CallScope& current = current_scope();
  if (current.agent == agent) {
    return current;
  }
  CallScope scope;
  scope.agent = std::move(agent);
  scope.grad_enabled = current.grad_enabled;
  return scope;
}

std::shared_ptr<AgentCore> scope_agent() {
  const auto& agent = current_scope().agent;
  return agent ? agent : oldest_live_agent();
}

}  // namespace tensorcall::detail
