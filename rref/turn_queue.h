#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include <c10/util/FunctionRef.h>

#include <tensorcall/agent/runtime/future_state.h>
#include <tensorcall/base/error.h>

namespace tensorcall::detail {

class Turn;

/// Work that wants a turn at an object: a method, a fetch, `with_local` or a continuation.
struct TurnRequest {
  /// The line of an object's continuations, which no worker has as its rank.
  static constexpr Rank kContinuations = -1;

  /// Errors use this name, which lives as long as the agent.
  const std::string* name = nullptr;
  /// This is the caller, whose requests start in the order that they came.
  Rank line = kContinuations;
  CallChain chain = {};
  /// If not null, it keeps its place until this is done.
  FuturePtr gate = nullptr;
  /// It has had its turn already, and gave it back unused.
  bool returns = false;
  /// A continuation has the first turn of its method here.
  uint64_t first_turn = 0;
  /// The request or future that is held up while it is queued. May be null.
  std::shared_ptr<WaitNode> waiter = nullptr;

  // One of these is called once, on whichever thread decides it, so neither may block.
  std::function<void(Turn)> admit = {};
  /// A continuation has none, since it is never refused.
  std::function<void(Failure)> refuse = {};
};

/// The requests that wait at one object. Each has a place, which rises in the order of arrival. No
/// look-up scans the queue. One thread at a time may use it.
class TurnQueue {
 public:
  using Place = uint64_t;

  bool empty() const { return requests_.empty(); }
  /// One that returns goes to the front.
  Place add(TurnRequest request);
  /// Returns null if the request has left the queue.
  const TurnRequest* find(Place place) const;
  TurnRequest take(Place place);

  /// The oldest request that this turn has caused by a call: the call itself, or a continuation of
  /// it.
  std::optional<Place> first_caused_by(uint64_t token) const { return first_of({token, false, 0}); }
  /// The oldest continuation of the method that began with this turn.
  std::optional<Place> first_continuation_of(uint64_t first_turn) const {
    return first_of({first_turn, true, 0});
  }
  std::optional<Place> first_continuation() const;
  /// The head of the next line in rotation for which `may_start` holds.
  std::optional<Place> next_in_rotation(c10::function_ref<bool(const TurnRequest&)> may_start);

 private:
  /// A token, whether it is of the request's own method, and the request's place.
  using Cause = std::tuple<uint64_t, bool, Place>;

  static std::vector<Cause> causes_of(const TurnRequest& request, Place place);
  std::optional<Place> first_of(const Cause& from) const;

  Place first_place_ = Place{1} << 63U;
  Place last_place_ = first_place_;
  std::map<Place, TurnRequest> requests_;
  std::map<Rank, std::set<Place>> lines_;
  std::set<Cause> causes_;
  Rank last_line_ = TurnRequest::kContinuations;
};

}  // namespace tensorcall::detail
