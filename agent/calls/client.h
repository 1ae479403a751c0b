#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <unordered_map>

#include <tensorcall/agent/calls/borrowed_memory.h>
#include <tensorcall/agent/calls/call.h>
#include <tensorcall/agent/calls/call_counters.h>
#include <tensorcall/agent/calls/call_format.h>
#include <tensorcall/agent/calls/device_plan.h>
#include <tensorcall/agent/calls/messenger.h>
#include <tensorcall/agent/typed/exception_types.h>

namespace tensorcall::detail {

/// Returns zero for no deadline, and otherwise at least a microsecond.
Duration time_until(Deadline deadline);
Failure timeout_after(Duration timeout);

/// The calling side. It sends each call once the callee has room for it, and keeps it in a table
/// until it ends. A call ends exactly once: by its reply, its deadline, its cancellation, the loss
/// of its callee or the agent's stop, whichever takes it out of the table first.
///
/// Any thread may call any method. `mutex_` guards the table and the counters.
class Client final : public Service {
 public:
  Client(Runtime& runtime, const Membership& members, Messenger& messenger,
         const DevicePlan& devices, const ExceptionTypes& exceptions);

  const Membership& members() const { return members_; }
  const DevicePlan& devices() const { return devices_; }

  /// Returns whether the call was still pending.
  bool cancel(uint64_t id);
  /// Returns the worker that a call waits for, if it is still pending.
  std::optional<Rank> callee_of(uint64_t id) const;
  /// Returns the futures of the pending calls to one peer, or to all.
  std::vector<FuturePtr> pending_calls(std::optional<Rank> peer) const;
  /// Returns how many calls have ever been started.
  uint64_t started() const { return started_; }

  /// Takes a reply.
  void on_message(Inbound message) override;
  void on_credit(Rank peer) override;
  void on_peer_lost(Rank peer) override;
  void on_stop() override;
  std::string_view transfer_name(const Message& message) const override {
    return fits_frame(message) ? "" : "result";
  }
  bool idle() const override { return unfinished_ == 0; }
  void add_stats(Stats& stats) const override;

 private:
  friend class Call;

  struct Pending {
    FuturePtr future;
    Decoder decode;
    const FunctionInfo* operation;
    Rank peer;
    Duration timeout;
    Clock::time_point started;
    std::shared_ptr<const void> held;
    /// This is null unless the call's tensors go without a copy.
    std::shared_ptr<BorrowedMemory> borrowed = nullptr;
    bool in_inference_mode = false;
    Deadline deadline = kNoDeadline;
    /// A call whose deadline is far gets its timer from a sweep, if it is still pending then.
    std::optional<Timers::Id> timer = {};
    uint64_t bytes = 0;
    /// The request is large, or in a lane where it may wait for a large one.
    bool may_be_overtaken = false;
  };

  // A call goes through these in order.
  void begin(Call& call, const Header& header) const;
  FuturePtr send(Call& call, Decoder decode, std::shared_ptr<const void> held);
  /// Waits for room in the callee's window. Returns the reason if the call must not be sent.
  std::optional<Failure> wait_for_room(const Call& call, Window window, Deadline deadline,
                                       Duration& time_left);
  void start(Pending&& call, Duration time_left, Message&& request);

  /// These two need the lock.
  void start_timer(uint64_t id, Pending& call);
  Pending extract(std::unordered_map<uint64_t, Pending>::iterator entry);
  /// Gives the calls that have started since the last sweep their timers.
  void sweep();

  void expire(uint64_t id);
  /// Ends a call that is cancelled or has timed out, and tells its callee.
  bool give_up(uint64_t id, bool has_expired);
  /// Takes a call out of the table. If a `reply` ends it, that must come from its callee.
  std::optional<Pending> take(uint64_t id, const Inbound* reply = nullptr);
  /// Fails the calls to one peer, or to all.
  void fail_all(std::optional<Rank> peer, const Failure& failure);
  /// Counts and traces a call that has ended. It needs the lock.
  void count(uint64_t id, const Pending& call, const Inbound* reply, Clock::time_point now);
  void fail(Pending call, const Failure& failure);
  Failure failure_from_stop() const;

  Runtime& runtime_;
  const Membership& members_;
  Messenger& messenger_;
  const DevicePlan& devices_;
  const ExceptionTypes& exceptions_;

  std::atomic<uint64_t> started_ = 0;
  /// Unlike the table, this still counts a call while its continuations are being queued.
  std::atomic<size_t> unfinished_ = 0;
  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, Pending> pending_;
  /// No call up to this id needs a sweep.
  uint64_t swept_ = 0;
  bool is_sweep_scheduled_ = false;
  CallCounters counters_;
  std::mutex room_mutex_;
  std::condition_variable room_changed_;
};

}  // namespace tensorcall::detail
