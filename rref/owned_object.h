#pragma once

#include <functional>
#include <memory>

#include <tensorcall/agent/calls/request.h>
#include <tensorcall/rref/ledger.h>
#include <tensorcall/rref/turn_scheduler.h>

namespace tensorcall::detail {

/// The lane of a value's calls, which keeps each caller's in order.
uint64_t lane_of(const RefId& ref);
/// What names a fetch in errors and stats.
const FunctionInfo& fetch_operation();

/// A value on its owner, from before it is created until it is freed. Any thread may use it.
class OwnedObject : public std::enable_shared_from_this<OwnedObject> {
 public:
  OwnedObject(AgentCore& agent, const RefId& ref);

  /// Done once the value exists, or never will.
  const FuturePtr& created() const { return created_; }
  /// Completes `created`, unless it is done already.
  void finish_creation(Result result, const std::string& operation);
  /// Once `created` is done. Throws its error, or a ProtocolError if the value has another type.
  const Value& value_of_type(const std::type_info& type) const;

  Turnstile& turnstile() { return *turnstile_; }

  /// Calls the method that the request names next. `finish` gets its result, exactly once.
  void call_method(const RequestPtr& request, std::function<void(Result)> finish);
  /// Replies with a snapshot, taken between two methods.
  void fetch(const RequestPtr& request);
  /// A future of a copy, taken likewise.
  FuturePtr copy_async(const std::type_info& type, const CallChain& chain, Duration timeout);

 private:
  /// Runs `work` on the pool, in the object's turn, unless the entrant is refused.
  void take_turn(Entrant entrant, TaskOrigin origin, std::function<void(const Holding&)> work);
  /// A request that needs the object's turn.
  struct Visit {
    RequestPtr request;
    const std::string& name;
    TaskKind kind;
    /// Is called once: in the turn with nothing, or else with the reason why the turn never comes.
    std::function<void(std::optional<Failure>)> conclude;
  };
  void queue_visit(const std::shared_ptr<Visit>& visit, bool returns = false);
  void run_method(Request& request, std::function<void(Result)> finish) const;
  Result value() const;

  AgentCore& agent_;
  const FuturePtr created_ = std::make_shared<FutureState>();
  const std::shared_ptr<Turnstile> turnstile_;
};

}  // namespace tensorcall::detail
