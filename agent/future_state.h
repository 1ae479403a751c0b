#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <tensorcall/agent/scope.h>
#include <tensorcall/agent/task.h>
#include <tensorcall/agent/value.h>

namespace tensorcall::detail {

/// A reply that is still as it came. Decoding can run a user's codec, so it is left to the first
/// thread that wants the value, and never done by the one that receives.
struct EncodedValue {
  Reader in;
  Decoder decode;
  // For an error's text. Both live as long as the future's agent.
  const std::string* operation;
  const std::string* worker;
};

/// What the copies of a Future share. Any thread may call any method.
class FutureState {
 public:
  /// With an agent, waiters help it receive, and continuations have a pool to run on.
  explicit FutureState(std::shared_ptr<AgentCore> agent = nullptr);
  ~FutureState();

  // Each returns false, and changes nothing, if the state is already done.
  bool set_value(Value value);
  bool set_encoded(EncodedValue reply);
  bool set_error(std::exception_ptr error);

  /// Makes it the future of a call of its agent. Only before another thread can see it.
  void set_call(uint64_t call) { call_ = call; }
  /// Returns whether it was a call's, and that has now ended as cancelled.
  bool cancel();

  const std::shared_ptr<AgentCore>& agent() const { return agent_; }
  bool done() const { return done_.load(std::memory_order_acquire); }
  /// Returns whether it is done. On a pool thread whose agent stops, throws a CancelledError.
  bool wait_until(Deadline deadline);
  /// Waits, and throws the error if there is one. This thread's streams wait for the value's
  /// tensors.
  const Value& value();
  /// Once it is done: the error, or null. Does not decode.
  std::exception_ptr error() const { return error_; }

  /// Runs `callback` on the thread that completes the state, or now if it is done. That can be the
  /// thread that receives, so the callback must not block, throw or run a user's code.
  void on_done(Task callback);
  /// Runs a user's code in `scope` once the state is done, on a pool thread if there is an agent.
  /// On devices it follows what this thread has queued so far.
  void continue_with(CallScope scope, Task continuation);

 private:
  template <class Store>
  bool complete(Store store);
  void decode();

  const std::shared_ptr<AgentCore> agent_;
  uint64_t call_ = 0;
  std::atomic<bool> done_ = false;
  std::mutex mutex_;
  std::condition_variable completed_;
  std::vector<Task> callbacks_;
  std::exception_ptr error_;

  std::mutex decoding_;  // Guards the rest, once the state is done.
  Value value_;
  Fence fence_;
  std::unique_ptr<EncodedValue> encoded_;
  std::exception_ptr decoding_error_;
};

using FuturePtr = std::shared_ptr<FutureState>;

/// Done when all are, or as soon as one fails, with its error.
FuturePtr when_all(const std::vector<FuturePtr>& states);

/// Done when all are, in whatever way.
FuturePtr when_all_end(const std::vector<FuturePtr>& states);

/// Gives `target` the outcome of `source`, when it has one.
void forward(const FuturePtr& source, FuturePtr target);

/// The writing end of a state. If it is destroyed unused, the state fails, so that nobody waits for
/// ever.
class PromiseState {
 public:
  PromiseState() = default;
  PromiseState(const PromiseState&) = delete;
  PromiseState& operator=(const PromiseState&) = delete;
  ~PromiseState();

  const FuturePtr& future() const { return future_; }
  // Each throws a UsageError if the state is already done.
  void set_value(Value value);
  void set_error(std::exception_ptr error);

 private:
  FuturePtr future_ = std::make_shared<FutureState>();
};

[[noreturn]] void throw_empty_handle(const char* type);

}  // namespace tensorcall::detail
