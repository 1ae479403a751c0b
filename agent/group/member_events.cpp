#include <tensorcall/agent/group/member_events.h>
#include <tensorcall/agent/runtime/scope.h>
#include <tensorcall/base/error.h>
#include <tensorcall/base/log.h>

namespace tensorcall::detail {

void MemberEvents::start() {
  if (const std::scoped_lock lock(mutex_); queue_.empty()) {
    attended_ = false;
    return;
  }
  runtime_.pool().submit([this] { run(); });
}

void MemberEvents::report_join(Rank peer) {
  const WorkerInfo& worker = members_.info(peer);
  log_info(runtime_.name(), worker.name + " has joined as rank " + std::to_string(worker.rank));
  record(TraceKind::Join, peer, worker.name + " has joined");
  tell_services_(peer);
  if (callbacks_.on_join) {
    post([this, worker] { callbacks_.on_join(worker); });
  }
}

void MemberEvents::report_loss(Rank peer) {
  const std::string& cause = members_.describe_loss(peer);
  log_info(runtime_.name(), cause);
  record(TraceKind::Loss, peer, cause);
  if (callbacks_.on_loss) {
    post([this, loss = PeerLoss{members_.info(peer), cause, members_.has_left(peer)}] {
      callbacks_.on_loss(loss);
    });
  }
}

void MemberEvents::record(TraceKind kind, Rank peer, const std::string& text) const {
  if (TraceSink* tracer = runtime_.tracer()) {
    tracer->record(kind, Clock::now(), peer, 0, 0, text);
  }
}

void MemberEvents::post(std::function<void()> event) {
  std::unique_lock lock(mutex_);
  queue_.push_back(std::move(event));
  if (!std::exchange(attended_, true)) {
    lock.unlock();
    runtime_.pool().submit([this] { run(); });
  }
}

void MemberEvents::run() {
  std::unique_lock lock(mutex_);
  while (!queue_.empty() && !runtime_.stopped()) {
    const auto event = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    try {
      const ScopeGuard guard(scope_for(runtime_.shared_from_this()));
      event();
    } catch (...) {
      log_warning(runtime_.name(),
                  "on_join or on_loss threw: " + Failure::thrown(std::current_exception()).message);
    }
    lock.lock();
  }
  attended_ = false;
}

}  // namespace tensorcall::detail
