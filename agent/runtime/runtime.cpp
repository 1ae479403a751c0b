#include <mutex>
#include <thread>
#include <vector>

#include <tensorcall/agent/runtime/runtime.h>
#include <tensorcall/base/error.h>

namespace tensorcall::detail {
namespace {

thread_local Runtime* agent_without_user_code = nullptr;

struct LiveAgents {
  std::mutex mutex;
  std::vector<std::shared_ptr<Runtime>> oldest_first;
};

/// The list is never destroyed, because a handler can outlast the exit's patience. A forked child
/// has a list of its own, and never destroys its parent's agents, which would wait for their
/// threads.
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

Runtime::Runtime(RuntimeConfig config, Transport& transport, std::function<bool(Rank)> must_hold)
    : name_(std::move(config.name)),
      rpc_timeout_(config.rpc_timeout),
      caller_spinner_(transport),
      pool_spinner_(transport),
      pool_(
          config.num_worker_threads, config.max_threads,
          [this](c10::function_ref<bool()> ready) { pool_spinner_.spin_until(ready); },
          std::move(must_hold)) {}

void Runtime::mark_started() {
  LiveAgents& live = live_agents();
  const std::scoped_lock lock(live.mutex);
  live.oldest_first.push_back(shared_from_this());
}

bool Runtime::mark_stopped() {
  LiveAgents& live = live_agents();
  const std::scoped_lock lock(live.mutex);
  std::erase_if(live.oldest_first, [&](const auto& other) { return other.get() == this; });
  return !stopped_.exchange(true);
}

std::shared_ptr<Runtime> Runtime::oldest() {
  LiveAgents& live = live_agents();
  const std::scoped_lock lock(live.mutex);
  if (live.oldest_first.empty()) {
    throw UsageError(
        std::string("no agent is running: init_rpc has not been called, or its agent has stopped") +
        (fork_generation != 0 ? "; an agent does not come along through fork()" : ""));
  }
  return live.oldest_first.front();
}

void Runtime::check_running() const {
  fork_guard_.check("Agent");
  if (stopped_) {
    throw UsageError("the agent of " + name_ + " has stopped", name_);
  }
}

void Runtime::set_rpc_timeout(Duration timeout) {
  deadline_after(timeout);  // This refuses a negative one.
  rpc_timeout_ = timeout;
}

void Runtime::run_user_code(Task task) {
  NoUserCode::agent() != nullptr ? pool_.submit(std::move(task)) : task();
}

NoUserCode::NoUserCode(Runtime& agent) : outer_(std::exchange(agent_without_user_code, &agent)) {}

NoUserCode::~NoUserCode() {
  agent_without_user_code = outer_;
}

Runtime* NoUserCode::agent() {
  return agent_without_user_code;
}

}  // namespace tensorcall::detail
