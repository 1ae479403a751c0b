#pragma once

#include <exception>
#include <memory>

#include <tensorcall/agent/runtime/worker.h>
#include <tensorcall/agent/typed/function.h>

namespace tensorcall::detail {

/// How the caller waits.
enum class CallStyle : uint8_t {
  /// Its tensors need no copy. In a handler, it inherits the deadline and the cancellation, unless
  /// it has a timeout.
  Blocking,
  Async,
  /// Like Async, but it never waits for room: what fills the window may be waiting for it.
  Barrier
};

/// A Target that has been looked up.
struct Destination {
  Rank rank;
  std::optional<Duration> timeout;
};

/// A request while it is being written.
class Call {
 public:
  /// A request to a service, which opens it as a `Request`. `operation` names it in errors and
  /// must live for ever. Throws a UsageError if the agent has stopped or the target does not exist.
  Call(const std::shared_ptr<AgentCore>& agent, const Target& target, const Header& header,
       const FunctionInfo& operation, CallStyle style);
  Call(const std::shared_ptr<AgentCore>& agent, Destination to, const Header& header,
       const FunctionInfo& operation, CallStyle style);

  /// A call of a registered function.
  static Call function(const std::shared_ptr<AgentCore>& agent, const Target& target,
                       const FunctionInfo& function, CallStyle style);

  Rank callee() const { return to_; }
  Writer& arguments() { return out_; }
  /// Writes what `Request::find_handler` reads.
  void name_handler(const FunctionInfo& function);

  /// Waits while the callee has too much queued. `held` is kept alive until the call is over.
  FuturePtr send(Decoder decode, std::shared_ptr<const void> held = nullptr) &&;

 private:
  /// Returns why, if the call must not be sent.
  std::exception_ptr wait_until_sendable(Window window);

  CallScope scope_;
  const FunctionInfo& operation_;
  Rank to_;
  Duration timeout_;
  Clock::time_point started_;
  Deadline deadline_;
  /// What the callee is told, or zero for no deadline.
  Duration time_left_ = {};
  bool waits_for_room_;
  bool blocks_a_handler_;
  /// The handler's, if this call is cancelled along with it.
  Cancellation* inherited_ = nullptr;
  Writer out_;
};

template <auto F, class... Args>
FuturePtr call_function(const std::shared_ptr<AgentCore>& agent, const Target& target,
                        CallStyle style, Args&&... arguments) {
  Call call = Call::function(agent, target, function_info<F>(), style);
  SignatureFor<F>::write_arguments(call.arguments(), std::forward<Args>(arguments)...);
  return std::move(call).send(result_decoder<F>());
}

}  // namespace tensorcall::detail
