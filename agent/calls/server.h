#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <variant>
#include <vector>

#include <tensorcall/agent/calls/call_counters.h>
#include <tensorcall/agent/calls/call_format.h>
#include <tensorcall/agent/calls/device_plan.h>
#include <tensorcall/agent/calls/peer_clocks.h>
#include <tensorcall/agent/runtime/cancellation.h>
#include <tensorcall/agent/typed/registry.h>

namespace tensorcall::detail {

class Server;

using Result = std::variant<Value, Failure>;
/// Takes the result of a request, exactly once.
using Finish = std::function<void(Result)>;

/// A call as its callee sees it. It passes from thread to thread, but only one uses it at a time.
/// It counts against its caller's window for as long as it lives.
class Request : public std::enable_shared_from_this<Request> {
 public:
  /// Only `Server::open` may call this.
  Request(Server& server, Inbound&& message);
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request();

  Rank from() const { return message_.from; }
  uint64_t id() const { return message_.in.header().id; }
  Reader& arguments() { return message_.in; }
  CallScope& scope() { return scope_; }
  /// This is known once `Server::find_handler` has succeeded.
  const Handler& handler() const { return *handler_; }
  /// Returns what names it in the stats and the trace.
  const FunctionInfo& function() const { return *function_; }
  /// Returns its place in the pool's queue. `kind` applies unless a handler is blocked on it.
  TaskOrigin origin(TaskKind kind) const {
    return {from(), terms_.blocks_a_handler ? TaskKind::Awaited : kind};
  }
  void count_as_started(Clock::time_point now = Clock::now()) {
    started_.store(now, std::memory_order_relaxed);
  }

 private:
  friend class Server;

  void set_deadline(Deadline deadline);

  Server& server_;
  Inbound message_;
  const Clock::time_point arrived_ = Clock::now();
  const RequestTerms terms_;
  const Modes modes_;
  CallScope scope_;
  const Handler* handler_ = nullptr;
  /// The caller's clock is being measured, and the deadline is to be set by it.
  bool doubts_deadline_ = false;
  /// The object of a method that has returned a promise's future. It may hold that promise, and so
  /// itself, until the server lets go of it. The server's lock guards this.
  Value promiser_;

  // The rest is for the stats, and whoever asks for those reads the two atomics.
  std::atomic<const FunctionInfo*> function_ = &unknown_function();
  std::atomic<Clock::time_point> started_ = kNoDeadline;
  uint64_t bytes_sent_ = 0;
  bool succeeded_ = false;

  // The server's lock guards these.
  Request* older_ = nullptr;
  Request* newer_ = nullptr;
  bool is_indexed_ = false;
  bool outlives_caller_ = false;
};

using RequestPtr = std::shared_ptr<Request>;

/// The serving side. It runs the registered functions that peers call and sends their replies.
/// References and barriers pass their own requests through the same steps.
///
/// A reply never waits for room, since its thread or object serves others too. Instead a caller's
/// new requests do not start while its window of replies is full.
///
/// Any thread may call any method. `mutex_` guards the open requests and the counters.
class Server final : public Service {
 public:
  Server(Runtime& runtime, const Membership& members, Messenger& messenger, PeerClocks& clocks,
         const DevicePlan& devices, const Registry& registry);

  /// Takes a call of a function, or a cancellation.
  void on_message(Inbound message) override;

  // A request goes through these in order.
  RequestPtr open(Inbound&& message);
  /// Does `find_handler`, `submit` and `run` for a function or constructor.
  void serve(const RequestPtr& request, Finish finish);
  /// Reads what `Call::name_handler` wrote. Returns the reason if no handler matches.
  std::optional<Failure> find_handler(Request& request) const;
  /// Gives the pool a task that runs the request, once the request's gate is open.
  void submit(Request& request, Task task);
  /// Returns null, or a future that must be done before the work starts. Ask once for a request.
  FuturePtr gate(Request& request);
  /// Runs the handler on this thread, in the request's scope, unless there is an obstacle. `finish`
  /// gets the result before this returns, or when a deferred handler's future is done.
  void run(Request& request, const Value& object, Finish finish);
  /// Returns the reason if the work must not start any more.
  std::optional<Failure> obstacle(Request& request, Clock::time_point now = Clock::now()) const;
  /// Sends a snapshot of the result. Unless that is a failure, this runs a user's codec.
  void reply(Request& request, Result result, uint64_t lane = 0);

  /// Replies with nothing, along with the next message if one is likely. This alone may be called
  /// while another thread runs the handler.
  void acknowledge(const Request& request);
  /// Frees a request from its deadline and its caller, for work that others may come to need. It
  /// must come before `gate`.
  void outlive_caller(Request& request);
  /// Names a request in the stats and the trace. `operation` must live for ever.
  void count_as(Request& request, const FunctionInfo& operation) const;
  /// Returns null if that request is over, or outlives its caller.
  std::shared_ptr<Cancellation> cancellation_of(Rank caller, uint64_t call);

  /// Returns whether the caller's window of replies has room, or waiting for that is of no use.
  bool replies_fit(Rank caller) const;
  /// Returns whether the caller's window of replies is full. If it is, `resume` is called once it
  /// has room, with no lock held, and must not block.
  bool hold_until_replies_fit(Rank caller, Task resume);

  void on_credit(Rank peer) override { resume_held(peer); }
  void on_peer_lost(Rank peer) override;
  void on_stop() override;
  void release() override;
  void add_stats(Stats& stats) const override;

 private:
  friend class Request;
  /// A caller, and its number for a call.
  using CallId = std::pair<Rank, uint64_t>;

  void close(Request& request);
  void on_cancellation(const CallId& call, CancelKind kind);
  /// Puts the open requests into `cancellations_`. It needs the lock.
  void index_requests();
  void forget_cancellation(const CallId& call);
  /// Resumes the work that was held for one caller, or for any, if there is room now.
  void resume_held(std::optional<Rank> caller);
  /// Returns how much later the request's deadline is here than on its caller.
  Clock::duration lateness(const Request& request) const;
  void trace(TraceKind kind, const Request& request, uint64_t amount = 0) const;

  Runtime& runtime_;
  const Membership& members_;
  Messenger& messenger_;
  PeerClocks& clocks_;
  const DevicePlan& devices_;
  const Registry& registry_;

  mutable std::mutex mutex_;
  /// The open requests form a list, which ends in this one.
  Request* newest_ = nullptr;
  /// Few requests are ever looked up, so they get their entries only when one is. A cancellation
  /// that has overtaken its request waits here too.
  std::map<CallId, std::shared_ptr<Cancellation>> cancellations_;
  CallCounters counters_;
  /// This is apart from `mutex_`, because it is taken under the pool's lock and the turns' lock.
  std::mutex held_mutex_;
  std::multimap<Rank, Task> held_;
};

}  // namespace tensorcall::detail
