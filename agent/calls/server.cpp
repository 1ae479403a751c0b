#include <tensorcall/agent/calls/server.h>
#include <tensorcall/rpc/agent_core.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

// How long a cancellation waits for a request that it has overtaken.
constexpr std::chrono::minutes kLongestTransfer{5};

}  // namespace

OpenRequests::OpenRequests(AgentCore& agent)
    : agent_(agent), book_(CallBook::Side::Handled, agent.members()) {}

void OpenRequests::send(Rank callee, uint64_t call, Kind kind) {
  agent_.send(callee, {make_header(kService, kind, call)});
}

std::shared_ptr<Cancellation> OpenRequests::enter(RequestRecord& request) {
  auto cancellation = std::make_shared<Cancellation>();
  const std::scoped_lock lock(mutex_);
  const auto entry =
      requests_.try_emplace({request.caller, request.id}, std::move(cancellation)).first;
  request.index = open_.size();
  open_.push_back(&request);
  return entry->second;
}

void OpenRequests::leave(const RequestRecord& request) {
  const auto now = Clock::now();
  const auto started = std::min(request.started.load(std::memory_order_relaxed), now);
  const std::scoped_lock lock(mutex_);
  requests_.erase({request.caller, request.id});
  open_.back()->index = request.index;
  open_[request.index] = open_.back();
  open_.pop_back();
  book_.count({request.function.load(std::memory_order_relaxed), request.caller, request.succeeded,
               request.bytes_sent, request.bytes_received, now - request.arrived,
               started - request.arrived});
}

void OpenRequests::add_stats(Stats& stats) const {
  std::vector<OpenCall> open;
  std::unique_lock lock(mutex_);
  for (const RequestRecord* request : open_) {
    const bool is_queued = request->started.load(std::memory_order_relaxed) == kNoDeadline;
    open.push_back({request->function.load(std::memory_order_acquire), request->caller,
                    is_queued ? CallState::Queued : CallState::Running, request->arrived});
  }
  CallBook book = book_;
  lock.unlock();
  std::move(book).report(std::move(open), stats);
}

std::shared_ptr<Cancellation> OpenRequests::find(Rank caller, uint64_t call) const {
  const std::scoped_lock lock(mutex_);
  const auto found = requests_.find({caller, call});
  return found == requests_.end() ? nullptr : found->second;
}

void OpenRequests::shield(Rank caller, uint64_t call) {
  const std::scoped_lock lock(mutex_);
  requests_.erase({caller, call});
}

void OpenRequests::on_message(Inbound message) {
  const std::pair key(message.from, message.in.header().id);
  const auto kind = static_cast<Kind>(message.in.header().kind);
  std::unique_lock lock(mutex_);
  auto found = requests_.find(key);
  if (found == requests_.end()) {
    if (kind == Kind::Cancel || kind == Kind::Expire) {
      return;  // It is over.
    }
    found = requests_.emplace(key, std::make_shared<Cancellation>()).first;
    agent_.timers().schedule(Clock::now() + kLongestTransfer,
                             [this, key] { shield(key.first, key.second); });
  }
  const auto cancellation = found->second;
  lock.unlock();
  kind == Kind::Expire || kind == Kind::ExpireEarly ? cancellation->expire()
                                                    : cancellation->cancel();
}

void OpenRequests::on_stop() {
  std::unique_lock lock(mutex_);
  const auto open = requests_;
  lock.unlock();
  for (const auto& [key, cancellation] : open) {
    cancellation->cancel();
  }
}

void OpenRequests::on_peer_lost(Rank peer) {
  std::vector<std::shared_ptr<Cancellation>> theirs;
  std::unique_lock lock(mutex_);
  for (auto next = requests_.lower_bound({peer, 0});
       next != requests_.end() && next->first.first == peer; ++next) {
    theirs.push_back(next->second);
  }
  book_.retire(peer);
  lock.unlock();
  for (const auto& cancellation : theirs) {
    cancellation->cancel();
  }
}

}  // namespace tensorcall::detail
