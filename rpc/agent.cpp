#include <exception>
#include <thread>

#include <tensorcall/base/log.h>
#include <tensorcall/rpc/agent.h>
#include <tensorcall/rpc/agent_core.h>

namespace tensorcall {

using detail::core_of;

detail::Value AgentView::gather(const GatherOptions& options, const detail::Value& mine,
                                const detail::GatherType& type) const {
  return core_of(*this).gatherer().all_gather(options, mine, type);
}

void AgentView::barrier(const GatherOptions& options) const {
  all_gather(std::monostate{}, options);
}

void AgentView::unpublish(const std::string& name) const {
  core()->coordinator().names().unpublish(name);
}

WorkerInfo AgentView::wait_for_worker(const std::string& name,
                                      std::optional<Duration> timeout) const {
  return core()->coordinator().names().wait_for_worker(name, timeout.value_or(get_rpc_timeout()));
}

WorkerInfo AgentView::get_worker_info() const {
  return core_of(*this).members().self();
}

WorkerInfo AgentView::get_worker_info(const Target& worker) const {
  return core_of(*this).members().info(core_of(*this).members().find(worker));
}

std::vector<WorkerInfo> AgentView::get_workers() const {
  std::vector<WorkerInfo> workers;
  for (const detail::Rank rank : core_of(*this).members().visible()) {
    workers.push_back(core_of(*this).members().info(rank));
  }
  return workers;
}

Duration AgentView::get_rpc_timeout() const {
  return core()->rpc_timeout();
}

void AgentView::set_rpc_timeout(Duration timeout) const {
  core()->set_rpc_timeout(timeout);
}

Stats AgentView::stats() const {
  return core_of(*this).stats();
}

const std::shared_ptr<detail::Runtime>& AgentView::core() const {
  if (!core_) {
    detail::throw_empty_handle("Agent");
  }
  core_->fork_guard().check("Agent");
  return core_;
}

bool AgentView::is_usable() const {
  return core_ && !core_->fork_guard().inherited();
}

Agent::Agent(std::shared_ptr<detail::Runtime> core)
    : AgentView(std::move(core)), exceptions_at_start_(std::uncaught_exceptions()) {}

Agent::Agent(Agent&& other) noexcept = default;

Agent& Agent::operator=(Agent&& other) noexcept {
  if (this != &other) {
    stop_quietly();
    exceptions_at_start_ = other.exceptions_at_start_;
    AgentView::operator=(std::move(other));
  }
  return *this;
}

Agent::~Agent() {
  stop_quietly();
}

void Agent::shutdown(Duration timeout) {
  core_of(*this).shutdown(timeout);
}

void Agent::shutdown_now() {
  core_of(*this).stop_now();
}

void Agent::stop_quietly() noexcept {
  if (!is_usable()) {
    return;
  }
  try {
    if (core()->pool().owns_this_thread()) {
      // The stop joins this thread, so another has to do it.
      std::thread([view = AgentView(core())] { core_of(view).stop_now(); }).detach();
    } else if (std::uncaught_exceptions() > exceptions_at_start_) {
      shutdown_now();
    } else {
      shutdown();
    }
  } catch (const std::exception& error) {
    detail::log_warning(get_worker_info().name, error.what());
  }
}

}  // namespace tensorcall
