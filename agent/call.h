#pragma once

#include <memory>

#include <tensorcall/agent/function.h>
#include <tensorcall/agent/worker.h>

namespace tensorcall::detail {

/// How the caller waits. Only a blocking call inherits its handler's deadline.
enum class CallStyle : uint8_t { Blocking, Async };

/// A request while it is being written.
class Call {
 public:
  /// A request to a service, which opens it as a `Request`. `operation` names it in errors and
  /// must live for ever. Throws a UsageError if the agent has stopped or the target does not exist.
  Call(std::shared_ptr<AgentCore> agent, const Target& target, const Header& header,
       const FunctionInfo& operation, CallStyle style);

  /// A call of a registered function.
  static Call function(std::shared_ptr<AgentCore> agent, const Target& target,
                       const FunctionInfo& function, CallStyle style);

  Rank callee() const { return to_; }
  Writer& arguments() { return out_; }
  /// Writes what `Request::find_handler` reads.
  void name_handler(const FunctionInfo& function);

  /// `held` is kept alive until the call is over.
  FuturePtr send(Decoder decode, std::shared_ptr<const void> held = nullptr) &&;

 private:
  CallScope scope_;
  const FunctionInfo& operation_;
  Rank to_;
  Duration timeout_;
  Deadline deadline_;
  Writer out_;
};

template <auto F, class... Args>
FuturePtr call_function(std::shared_ptr<AgentCore> agent, const Target& target, CallStyle style,
                        Args&&... arguments) {
  Call call = Call::function(std::move(agent), target, function_info<F>(), style);
  SignatureFor<F>::write_arguments(call.arguments(), std::forward<Args>(arguments)...);
  return std::move(call).send(result_decoder<F>());
}

}  // namespace tensorcall::detail
