#pragma once

#include <memory>

#include <tensorcall/agent/runtime/worker.h>
#include <tensorcall/agent/typed/function.h>

namespace tensorcall::detail {

class Client;

/// How the caller waits.
enum class CallStyle : uint8_t {
  /// The caller blocks, so the tensors need no copy. In a handler, a call with no timeout of its
  /// own inherits the handler's deadline and cancellation.
  Blocking,
  Async,
  /// The call is asynchronous and never waits for room, since what fills the window may wait for
  /// it.
  Barrier
};

/// A Target that has been looked up.
struct Destination {
  Rank rank;
  std::optional<Duration> timeout;
};

/// Returns the number of the target, which differs for each of its lives in a dynamic group. Throws
/// a UsageError if it does not exist.
Rank life_of(Runtime& agent, const Target& target);

/// A request while its arguments are being written. It is the handle through which templates reach
/// the Client, so client.cpp defines its methods.
class Call {
 public:
  /// Starts a request to the service that `header` names. `operation` names it in errors and must
  /// live for ever. Throws a UsageError if the agent has stopped or the target does not exist.
  Call(const std::shared_ptr<Runtime>& agent, const Target& target, const Header& header,
       const FunctionInfo& operation, CallStyle style);
  Call(const std::shared_ptr<Runtime>& agent, Destination to, const Header& header,
       const FunctionInfo& operation, CallStyle style);

  /// Starts a call of a registered function.
  static Call function(const std::shared_ptr<Runtime>& agent, const Target& target,
                       const FunctionInfo& function, CallStyle style);

  Rank callee() const { return to_.rank; }
  Writer& arguments() { return out_; }
  /// Writes what `Server::find_handler` reads.
  void name_handler(const FunctionInfo& function);

  /// Gives the reply this much longer than the timeout, which still bounds the wait for room.
  void set_grace(Duration grace) { grace_ = grace; }

  /// Waits while the callee has too much queued. `held` is kept alive until the call is over.
  FuturePtr send(Decoder decode, std::shared_ptr<const void> held = nullptr) &&;

 private:
  friend class Client;

  Client& client_;
  CallScope scope_;
  const FunctionInfo& operation_;
  Destination to_;
  CallStyle style_;
  Duration grace_ = {};
  Clock::time_point started_ = Clock::now();
  Writer out_;
};

template <auto F, class... Args>
FuturePtr call_function(const std::shared_ptr<Runtime>& agent, const Target& target,
                        CallStyle style, Args&&... arguments) {
  Call call = Call::function(agent, target, function_info<F>(), style);
  SignatureFor<F>::write_arguments(call.arguments(), std::forward<Args>(arguments)...);
  return std::move(call).send(result_decoder<F>());
}

}  // namespace tensorcall::detail
