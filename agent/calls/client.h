#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <unordered_map>

#include <tensorcall/agent/calls/borrowed_memory.h>
#include <tensorcall/agent/calls/call_counters.h>
#include <tensorcall/agent/calls/service.h>
#include <tensorcall/agent/runtime/timers.h>
#include <tensorcall/agent/typed/function.h>
#include <tensorcall/base/error.h>

namespace tensorcall::detail {

Failure timeout_after(Duration timeout);

enum class ReplyKind : uint8_t { Value, Failure };

/// The calls that this worker waits on. Each ends exactly once: by its reply, its deadline,
/// its cancellation, the loss of its peer or the stop, whichever takes it out of the table first.
class Caller final : public Service {
 public:
  static constexpr ServiceId kService = ServiceId::Caller;

  struct Pending {
    FuturePtr future;
    Decoder decode;
    const FunctionInfo* operation;
    Rank peer;
    Duration timeout;
    Clock::time_point started;
    std::shared_ptr<const void> held;
    /// Null unless its tensors go without a copy.
    std::shared_ptr<BorrowedMemory> borrowed;
    bool in_inference_mode;
    Timers::Id timer = {};
    uint64_t bytes = 0;
    /// It is large, or in a lane, where it may wait for one that is.
    bool may_be_overtaken = false;
  };

  explicit Caller(AgentCore& agent);

  void start(Pending call, Deadline deadline, Message request);
  /// For the stats: a call has failed before `start`.
  void count_refusal(const FunctionInfo& operation, Rank peer, Clock::time_point started);
  /// Returns whether the call was still pending.
  bool cancel(uint64_t id);
  /// Whom a call waits for, if it is still pending.
  std::optional<Rank> callee_of(uint64_t id) const;
  /// The futures of those to one peer, or to all.
  std::vector<FuturePtr> pending_calls(std::optional<Rank> peer) const;
  /// Calls started so far.
  uint64_t started() const { return started_; }

  void on_message(Inbound message) override;
  void on_peer_lost(Rank peer) override;
  void on_stop() override;
  std::string_view transfer_name(const Message& message) const override {
    return fits_frame(message) ? "" : "result";
  }
  bool idle() const override { return unfinished_ == 0; }
  void add_stats(Stats& stats) const override;

 private:
  /// `reply` is what ends it, if anything does. It must come from the callee.
  std::optional<Pending> take(uint64_t id, const Inbound* reply = nullptr);
  /// Those to one peer, or to all.
  std::vector<Pending> take_all(std::optional<Rank> peer);
  /// Under the lock, for each call that ends.
  void count(uint64_t id, const Pending& call, const Inbound* reply, Clock::time_point now);
  void expire(uint64_t id);
  /// Returns whether the call cannot be given up yet, because a transport may still read memory
  /// that its caller could then free. If so, `retry` is called when it can.
  bool must_wait_for_transport(uint64_t id, Task retry);
  void fail(Pending call, const Failure& failure);
  Failure stop() const;

  AgentCore& agent_;
  std::atomic<uint64_t> started_ = 0;
  /// Unlike the table, this still counts a call while its continuations are being queued.
  std::atomic<size_t> unfinished_ = 0;
  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, Pending> pending_;
  CallBook book_;
};

}  // namespace tensorcall::detail
