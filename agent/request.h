#pragma once

#include <functional>
#include <memory>
#include <variant>

#include <tensorcall/agent/open_requests.h>
#include <tensorcall/agent/registry.h>
#include <tensorcall/agent/service.h>
#include <tensorcall/agent/trace_format.h>
#include <tensorcall/wire/error.h>

namespace tensorcall::detail {

using Result = std::variant<Value, Failure>;

/// The outcome of a future that is done. This can run a user's codec.
Result result_of(FutureState& future);

/// What a `Call` sent, on the callee. It passes from thread to thread, but only one uses it.
/// It counts against its caller's window for as long as it lives.
class Request : public std::enable_shared_from_this<Request> {
 public:
  Request(AgentCore& agent, Inbound message);
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request();

  Rank from() const { return message_.from; }
  Reader& arguments() { return message_.in; }
  CallScope& scope() { return scope_; }
  /// If not null, the handler must not start before this is done.
  const FuturePtr& gate() const { return message_.gate; }

  /// Reads what `Call::name_handler` wrote. Returns why, if no handler matches.
  std::optional<Failure> find_handler();
  const Handler& handler() const { return *handler_; }

  /// For the stats of a request that has no handler. `operation` must live for ever.
  void count_as(const FunctionInfo& operation);
  void count_as_started(Clock::time_point now = Clock::now());

  /// For work that others may come to need: it has no deadline, and survives its caller.
  void outlive_caller();
  /// Why the work must not start any more, if that is so.
  std::optional<Failure> obstacle(Clock::time_point now = Clock::now()) const;

  /// Runs the handler on this thread, in the request's scope, unless there is an obstacle. `finish`
  /// gets the result: before this returns, or when a deferred handler's future is done.
  void run(const Value& object, std::function<void(Result)> finish);

  /// Sends a snapshot of the result. Unless it is a failure, this runs a user's codec, and waits
  /// while the caller is behind in taking its replies.
  void reply(Result result, uint64_t lane = 0);
  /// Replies with nothing. Unlike the rest, this may be called while another thread runs the
  /// handler.
  void acknowledge() const;

 private:
  void trace(TraceKind kind, uint64_t amount = 0) const;

  AgentCore& agent_;
  Inbound message_;
  RequestRecord record_;
  CallScope scope_;
  const Handler* handler_ = nullptr;
};

using RequestPtr = std::shared_ptr<Request>;

/// Gives a task to the pool once the gate, which may be null, is done.
void submit_after(AgentCore& agent, const FuturePtr& gate, Task task);

}  // namespace tensorcall::detail
