#pragma once

#include <functional>
#include <memory>
#include <variant>

#include <tensorcall/agent/calls/call_format.h>
#include <tensorcall/agent/calls/server.h>
#include <tensorcall/agent/calls/service.h>
#include <tensorcall/agent/runtime/task_queue.h>
#include <tensorcall/agent/telemetry/trace_format.h>
#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/base/error.h>

namespace tensorcall::detail {

using Result = std::variant<Value, Failure>;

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
  /// If not null, the work must not start before this is done. Ask once, after `outlive_caller`.
  FuturePtr gate();
  /// For the pool. `kind` applies unless a handler is blocked on this request.
  TaskOrigin origin(TaskKind kind) const;

  /// Reads what `Call::name_handler` wrote. Returns why, if no handler matches.
  std::optional<Failure> find_handler();
  const Handler& handler() const { return *handler_; }

  /// For the stats of a request that has no handler. `operation` must live for ever.
  void count_as(const FunctionInfo& operation);
  void count_as_started(Clock::time_point now = Clock::now());

  /// For work that others may come to need: it has no deadline, and survives its caller.
  void outlive_caller();
  /// Why the work must not start any more, if that is so.
  std::optional<Failure> obstacle(Clock::time_point now = Clock::now());

  /// Runs the handler on this thread, in the request's scope, unless there is an obstacle. `finish`
  /// gets the result: before this returns, or when a deferred handler's future is done.
  void run(const Value& object, std::function<void(Result)> finish);

  /// Sends a snapshot of the result. Unless it is a failure, this runs a user's codec.
  void reply(Result result, uint64_t lane = 0);
  /// Replies with nothing. Unlike the rest, this may be called while another thread runs the
  /// handler.
  void acknowledge() const;

 private:
  Result result_of(FutureState& future) const;
  void set_deadline(Deadline deadline);
  /// How much later the deadline is here than on the caller.
  Clock::duration lateness() const;
  void trace(TraceKind kind, uint64_t amount = 0) const;

  AgentCore& agent_;
  Inbound message_;
  RequestRecord record_;
  RequestTerms terms_;
  Modes modes_;
  CallScope scope_;
  /// The caller's clock is being measured, and the deadline is to be set by it.
  bool doubts_deadline_ = false;
  const Handler* handler_ = nullptr;
};

using RequestPtr = std::shared_ptr<Request>;

/// Gives a task that runs the request to the pool, once the request's gate is open.
void submit_call(Request& request, Task task);

}  // namespace tensorcall::detail
