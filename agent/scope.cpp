#include <mutex>
#include <vector>

#include <c10/core/GradMode.h>

#include <tensorcall/agent/scope.h>
#include <tensorcall/wire/error.h>

namespace tensorcall::detail {
namespace {

struct LiveAgents {
  std::mutex mutex;
  std::vector<std::shared_ptr<AgentCore>> oldest_first;
};

LiveAgents& live_agents() {
  // Never destroyed: a program may call exit() while an agent's threads still run.
  static auto* const agents = new LiveAgents;
  return *agents;
}

}  // namespace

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
  if (const auto& agent = current_scope().agent) {
    return agent;
  }
  LiveAgents& live = live_agents();
  const std::scoped_lock lock(live.mutex);
  if (live.oldest_first.empty()) {
    throw UsageError("no agent is running: init_rpc has not been called, or its agent has stopped");
  }
  return live.oldest_first.front();
}

void add_live_agent(std::shared_ptr<AgentCore> agent) {
  LiveAgents& live = live_agents();
  const std::scoped_lock lock(live.mutex);
  live.oldest_first.push_back(std::move(agent));
}

void remove_live_agent(const AgentCore& agent) {
  LiveAgents& live = live_agents();
  const std::scoped_lock lock(live.mutex);
  std::erase_if(live.oldest_first, [&](const auto& other) { return other.get() == &agent; });
}

}  // namespace tensorcall::detail
