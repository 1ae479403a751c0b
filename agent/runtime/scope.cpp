#include <utility>

#include <tensorcall/agent/runtime/runtime.h>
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

CallScope scope_for(std::shared_ptr<Runtime> agent) {
  const CallScope& current = current_scope();
  if (current.agent == agent) {
    return current;
  }
  CallScope scope;
  scope.agent = std::move(agent);
  return scope;
}

std::shared_ptr<Runtime> scope_agent() {
  const auto& agent = current_scope().agent;
  return agent ? agent : Runtime::oldest();
}

void run_on_pool(Runtime& agent, Task task) {
  agent.pool().submit([task = std::move(task), agent = agent.shared_from_this()]() mutable {
    const ScopeGuard guard(scope_for(std::move(agent)));
    task();
  });
}

}  // namespace tensorcall::detail
