#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/agent/call_book.h>
#include <tensorcall/agent/service.h>

namespace tensorcall::detail {

/// Whether the caller of a request has given up on it. Any thread may call any method.
class Cancellation {
 public:
  bool happened() const { return happened_; }
  void cancel();
  /// The caller's deadline has passed, which is sooner than the callee's if the request was held
  /// up.
  bool expired() const { return expired_; }
  void expire() { expired_ = true; }
  /// Has a call that the request's handler made cancelled along with it.
  void pass_on_to(const FuturePtr& call);

 private:
  std::atomic<bool> happened_ = false;
  std::atomic<bool> expired_ = false;
  std::mutex mutex_;
  std::vector<std::weak_ptr<FutureState>> nested_;
};

/// The requests that this worker has yet to finish, for their callers to cancel and for the stats.
/// The loss of a caller cancels all of its own. Any thread may call any method.
class Cancellations final : public Service {
 public:
  static constexpr ServiceId kService = ServiceId::Cancellations;

  explicit Cancellations(AgentCore& agent);

  enum class Kind : uint8_t {
    Cancel,
    // These two may overtake their request.
    CancelEarly,
    ExpireEarly
  };

  /// On the caller.
  void send(Rank callee, uint64_t call, Kind kind);

  /// The record must stay where it is until `leave`, which counts it.
  std::shared_ptr<Cancellation> enter(RequestRecord& request);
  void leave(const RequestRecord& request);
  /// Nothing cancels that request from now on.
  void shield(Rank caller, uint64_t call);

  void on_message(Inbound message) override;
  void on_peer_lost(Rank peer) override;
  void add_stats(Stats& stats) const override;

 private:
  AgentCore& agent_;
  mutable std::mutex mutex_;
  std::map<std::pair<Rank, uint64_t>, std::shared_ptr<Cancellation>> requests_;
  std::vector<RequestRecord*> open_;
  CallBook book_;
};

}  // namespace tensorcall::detail
