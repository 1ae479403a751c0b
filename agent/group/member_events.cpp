#include <tensorcall/agent/group/member_events.h>
#include <tensorcall/base/error.h>
#include <tensorcall/base/log.h>
#include <tensorcall/rpc/agent_core.h>

namespace tensorcall::detail {

void MemberEvents::start() {
  if (const std::scoped_lock lock(mutex_); queue_.empty()) {
    attended_ = false;
    return;
  }
  agent_.pool().submit([this] { run(); });
}

void MemberEvents::post_join(const WorkerInfo& worker) {
  if (callbacks_.on_join) {
    post([this, worker] { callbacks_.on_join(worker); });
  }
}

void MemberEvents::post_loss(const PeerLoss& loss) {
  if (callbacks_.on_loss) {
    post([this, loss] { callbacks_.on_loss(loss); });
  }
}

void MemberEvents::post(std::function<void()> event) {
  std::unique_lock lock(mutex_);
  queue_.push_back(std::move(event));
  if (!std::exchange(attended_, true)) {
    lock.unlock();
    agent_.pool().submit([this] { run(); });
  }
}

void MemberEvents::run() {
  std::unique_lock lock(mutex_);
  while (!queue_.empty() && !agent_.stopped()) {
    const auto event = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    try {
      const ScopeGuard guard(scope_for(agent_.shared_from_this()));
      event();
    } catch (...) {
      log_warning(agent_.members().self().name,
                  "on_join or on_loss threw: " + Failure::thrown(std::current_exception()).message);
    }
    lock.lock();
  }
  attended_ = false;
}

}  // namespace tensorcall::detail
