#include <mutex>
#include <thread>
#include <vector>

#include <tensorcall/agent/runtime/runtime.h>
#include <tensorcall/base/error.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/rpc/agent_core.h>

namespace tensorcall::detail {
namespace {

struct LiveAgents {
  std::mutex mutex;
  std::vector<std::shared_ptr<AgentCore>> oldest_first;
};

/// It is never destroyed, because a handler can outlast the exit's patience. A forked child has a
/// list of its own, and never destroys its parent's agents, which would wait for their threads.
LiveAgents& live_agents() {
  return process_local<LiveAgents>();
}

/// Keeps the threads of an agent that nobody stopped from using libtorch while `exit` destroys it.
/// This library is loaded between libtorch and the program, so the program's static objects go
/// first, and an Agent among them still stops gracefully.
const struct FreezeAtExit {
  ~FreezeAtExit() {
    LiveAgents& live = live_agents();
    std::unique_lock lock(live.mutex);
    const auto agents = live.oldest_first;
    lock.unlock();
    for (const auto& agent : agents) {
      agent->freeze();
    }
    const Deadline enough = Clock::now() + std::chrono::seconds(2);  // A handler may take hours.
    for (const auto& agent : agents) {
      while (agent->pool().is_computing() && Clock::now() < enough) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
  }
} freeze_at_exit;

}  // namespace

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

std::shared_ptr<AgentCore> oldest_live_agent() {
  LiveAgents& live = live_agents();
  const std::scoped_lock lock(live.mutex);
  if (live.oldest_first.empty()) {
    throw UsageError(
        std::string("no agent is running: init_rpc has not been called, or its agent has stopped") +
        (fork_generation != 0 ? "; an agent does not come along through fork()" : ""));
  }
  return live.oldest_first.front();
}

}  // namespace tensorcall::detail
