#pragma once

#include <functional>
#include <memory>

#include <tensorcall/rref/ledger.h>
#include <tensorcall/rref/object_lock.h>

namespace tensorcall::detail {

inline constexpr const char* kCreation = "the creation of a referenced value";

/// Returns the lane of a value's calls, which keeps each caller's in order.
uint64_t lane_of(const RefId& ref);
/// Returns what names a fetch in errors and stats.
const FunctionInfo& fetch_operation();

/// A value on its owner, from before it is created until it is freed. Any thread may use it.
class OwnedObject : public std::enable_shared_from_this<OwnedObject> {
 public:
  OwnedObject(const ObjectHost& host, const RefId& ref);

  /// The future is done once the value exists, or never will.
  const FuturePtr& created() const { return created_; }
  /// Completes `created`, unless it is done already.
  void finish_creation(Result result, const std::string& operation);
  /// `created` must be done. Throws its error, or a ProtocolError if the value has another type.
  Value value_of_type(const std::type_info& type) const;

  ObjectLock& lock() { return *shared_lock(); }
  const std::shared_ptr<ObjectLock>& shared_lock() const {
    return lock_of_whole_ ? lock_of_whole_ : lock_;
  }
  /// Returns the lock of the object in whose method this one was made, or null.
  std::shared_ptr<ObjectLock> maker() const { return maker_.lock(); }

  // These two may be called only before anyone else has a reference.
  void take_turns_at(OwnedObject& whole) { lock_of_whole_ = whole.shared_lock(); }
  void set_maker(const std::shared_ptr<Turns>& maker) {
    maker_ = std::static_pointer_cast<ObjectLock>(maker);
  }

  /// Calls the method that the request names next. `finish` gets its result, exactly once.
  void call_method(const RequestPtr& request, Finish finish);
  /// Replies with a snapshot, taken between two methods.
  void fetch(const RequestPtr& request);
  /// Returns a future of a copy that is taken between two methods.
  FuturePtr copy_async(const std::type_info& type, const CallChain& chain, Duration timeout);

 private:
  /// Runs `work` on the pool, in the object's turn, unless the request is refused.
  void take_turn(TurnRequest wanted, TaskOrigin origin, std::function<void(const TurnGuard&)> work);
  /// A request that needs the object's turn.
  struct Visit {
    RequestPtr request;
    const std::string& name;
    TaskKind kind;
    /// This is called once: in the turn with nothing, or else with the reason why the turn never
    /// comes.
    std::function<void(std::optional<Failure>)> conclude;
  };
  void queue_visit(const std::shared_ptr<Visit>& visit, bool returns = false);
  void run_method(Request& request, Finish finish) const;
  Result value() const;

  const ObjectHost& host_;
  const FuturePtr created_ = std::make_shared<FutureState>();
  const std::shared_ptr<ObjectLock> lock_;
  std::shared_ptr<ObjectLock> lock_of_whole_;
  std::weak_ptr<ObjectLock> maker_;
};

}  // namespace tensorcall::detail
