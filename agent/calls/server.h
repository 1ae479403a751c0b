#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/agent/calls/call_counters.h>
#include <tensorcall/agent/calls/service.h>
#include <tensorcall/agent/runtime/cancellation.h>

namespace tensorcall::detail {

/// A request as the counters and the trace see it. The two atomics are read by whoever asks for the
/// stats. The rest belongs to the thread that has the request.
struct RequestRecord {
  Rank caller;
  uint64_t id;
  Clock::time_point arrived;
  uint64_t bytes_received;
  uint64_t bytes_sent = 0;
  bool succeeded = false;
  std::atomic<const FunctionInfo*> function = &unknown_function();
  std::atomic<Clock::time_point> started = kNoDeadline;
  /// Its place among the open ones.
  size_t index = 0;
};

/// The requests that this worker has yet to finish, for their callers to cancel and for the stats.
/// The loss of a caller cancels all of its own. Any thread may call any method.
class OpenRequests final : public Service {
 public:
  static constexpr ServiceId kService = ServiceId::Cancellations;

  explicit OpenRequests(AgentCore& agent);

  enum class Kind : uint8_t {
    Cancel,
    Expire,
    // These two may overtake their request.
    CancelEarly,
    ExpireEarly
  };

  /// On the caller.
  void send(Rank callee, uint64_t call, Kind kind);

  /// The record must stay where it is until `leave`, which counts it.
  std::shared_ptr<Cancellation> enter(RequestRecord& request);
  void leave(const RequestRecord& request);
  /// Null if that request is over, or shielded.
  std::shared_ptr<Cancellation> find(Rank caller, uint64_t call) const;
  /// Nothing cancels that request from now on.
  void shield(Rank caller, uint64_t call);

  void on_message(Inbound message) override;
  void on_peer_lost(Rank peer) override;
  void on_stop() override;
  void add_stats(Stats& stats) const override;

 private:
  AgentCore& agent_;
  mutable std::mutex mutex_;
  std::map<std::pair<Rank, uint64_t>, std::shared_ptr<Cancellation>> requests_;
  std::vector<RequestRecord*> open_;
  CallBook book_;
};

}  // namespace tensorcall::detail
