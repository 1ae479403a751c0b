#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/agent/runtime/scope.h>
#include <tensorcall/agent/runtime/thread_state.h>
#include <tensorcall/agent/runtime/value.h>
#include <tensorcall/agent/runtime/wait_node.h>
#include <tensorcall/base/fork_guard.h>

namespace tensorcall::detail {

/// A reply that is still as it came. Decoding can run a user's codec, so it is left to the first
/// thread that wants the value, and never done by the one that receives.
struct EncodedValue {
  Reader in;
  Decoder decode;
  // These two are for an error's text, and live as long as the future's agent.
  const std::string* operation;
  const std::string* worker;
  /// The mode of the call, which decides the kind of its tensors whichever thread decodes them.
  bool in_inference_mode;
};

/// A user's code that is to run once a future is done, and all that it takes along.
struct Continuation {
  Task task;
  /// The future that the task completes, if there is one.
  std::shared_ptr<WaitNode> outcome = nullptr;
  CallScope scope = current_scope();
  ThreadState state = ThreadState();
};

/// What the copies of a Future share. Any thread may call any method.
class FutureState final : public WaitNode {
 public:
  /// With an agent, waiters help it receive, and continuations have a pool to run on.
  explicit FutureState(std::shared_ptr<Runtime> agent = nullptr);
  ~FutureState() override;

  // Each returns false, and changes nothing, if the state is already done.
  bool set_value(Value value);
  bool set_encoded(EncodedValue reply);
  bool set_error(std::exception_ptr error);

  /// Makes it the future of a call of its agent. Only before another thread can see it.
  void set_call(uint64_t call);
  /// Says what `cancel` does, for a future that is not a call's. Only before another thread can
  /// see it.
  void set_canceller(std::function<bool()> cancel) { canceller_ = std::move(cancel); }
  /// Returns false for a future that has neither a call nor a canceller.
  bool cancel() override;

  const std::shared_ptr<Runtime>& agent() const { return agent_; }
  const ForkGuard& fork_guard() const { return fork_guard_; }

  /// Returns whether it is the future of a Promise, and not of a coroutine or a continuation.
  bool is_promised() const { return is_promised_; }
  /// Notes that the call which `scope` serves waits for this, if it is a promise's future.
  void add_waiter(const CallScope& scope);
  bool done() const { return done_.load(std::memory_order_acquire); }
  /// Returns whether it is done. On a pool thread whose agent stops, throws a CancelledError.
  /// `is_needed` says that the caller fails if it is not, so that the wait can be part of a
  /// deadlock.
  bool wait_until(Deadline deadline, bool is_needed = false);
  /// Waits, and throws the error if there is one. This thread's streams wait for the value's
  /// tensors.
  const Value& value();
  /// Returns the error of a future that is done, or null. It does not decode the value.
  std::exception_ptr error() const { return error_; }

  /// Runs `callback` on the thread that completes the state, or now if it is done. That can be the
  /// thread that receives, so the callback must not block, throw or run a user's code.
  void on_done(Task callback);
  /// Gives `watcher` an empty value once this state is done. Unlike a callback, a watcher that has
  /// been destroyed is forgotten.
  void notify(const std::shared_ptr<FutureState>& watcher);
  /// Runs a user's code once the state is done, on a pool thread if there is an agent, and in a
  /// turn if its scope has an object. On devices it follows what this thread has queued so far.
  void continue_with(Continuation continuation);

 private:
  friend class PromiseState;

  template <class Store>
  bool complete(Store store);
  void decode();

  const std::shared_ptr<Runtime> agent_;
  const ForkGuard fork_guard_;
  uint64_t call_ = 0;
  std::function<bool()> canceller_;
  std::atomic<bool> done_ = false;
  /// This is set once a Promise has given the future out.
  std::atomic<bool> is_promised_ = false;

  // The node's mutex guards these.
  /// The calls that have waited for a promise's future. A null one is work that serves no call.
  std::vector<std::shared_ptr<Cancellation>> waiters_;
  std::condition_variable completed_;
  std::vector<Task> callbacks_;
  std::vector<std::weak_ptr<FutureState>> watchers_;
  std::exception_ptr error_;

  std::mutex decoding_;  // Guards the rest, once the state is done.
  Value value_;
  Fence fence_;
  std::unique_ptr<EncodedValue> encoded_;
  std::exception_ptr decoding_error_;
};

using FuturePtr = std::shared_ptr<FutureState>;

/// Returns a future that is done when all are, or fails as soon as one does.
FuturePtr when_all(const std::vector<FuturePtr>& states);

/// Returns a future that is done when all have succeeded or failed.
FuturePtr when_all_end(const std::vector<FuturePtr>& states);

/// Returns the index of the first that is done, or nothing if none is by the deadline.
std::optional<size_t> first_done(const std::vector<FuturePtr>& states, Deadline deadline);

/// Waits for a future that only this thread has. It is cancelled along with the call that the
/// thread serves, and if the wait is interrupted.
void wait_as_part_of_call(const FuturePtr& future);

/// Gives `target` the outcome of `source`, when it has one.
void forward(const FuturePtr& source, const FuturePtr& target);

/// The writing end of a state. If it is destroyed unused, the state fails, so that nobody waits for
/// ever.
class PromiseState {
 public:
  PromiseState() { future_->note_turn(); }
  PromiseState(const PromiseState&) = delete;
  PromiseState& operator=(const PromiseState&) = delete;
  ~PromiseState();

  const FuturePtr& future() const { return future_; }
  /// Returns the future too, and notes that the call which this thread serves waits on it.
  const FuturePtr& hand_out_future() const;
  /// Returns whether the future was handed out, and all who had it have dropped it or given up.
  bool is_abandoned() const;
  // Each throws a UsageError if the state is already done, and returns `!is_abandoned()`.
  bool set_value(Value value);
  bool set_error(std::exception_ptr error);

 private:
  FuturePtr future_ = std::make_shared<FutureState>();
};

[[noreturn]] void throw_empty_handle(const char* type);

}  // namespace tensorcall::detail
