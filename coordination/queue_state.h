#pragma once

#include <limits>
#include <map>
#include <memory>
#include <mutex>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/coordination/coordinator.h>
#include <tensorcall/coordination/items.h>

namespace tensorcall::detail {

/// A queue on its owner.
///
/// A consumer may give a pop up while the item is on its way to it. So an item is only lent by
/// `pop`, and keeps its place and its room until the consumer says in `settle` whether it has taken
/// it. A caller names each of its pushes and pops by a ticket.
///
/// The methods take turns, which keeps each caller's in order. Losses and stats come from outside
/// the turns, so `mutex_` guards the state too. Nothing is completed or destroyed under it.
class QueueState final : public Coordinator::Part {
 public:
  enum class Pushed : uint8_t { Stored, Withdrawn, Closed };

  static void add_to(Registry& registry);
  /// Returns one of the methods below as callers name it.
  template <auto Method>
  static const FunctionInfo& method();
  static Value make(Runtime& agent, size_t capacity);

  QueueState(Runtime& agent, size_t capacity);
  ~QueueState() override;

  Future<Pushed> push(uint64_t ticket, Item item);
  /// The batch has one item, or none if the pop is withdrawn or the queue has closed.
  Future<Batch> pop(uint64_t ticket);
  /// Ends a push or a pop that still waits, or a loan.
  void settle(uint64_t ticket, bool is_taken);
  void put_back(Item item);
  uint64_t size() const;
  void close();

  /// Closes the queue, and lets no pop wait for a loan, since no peer can settle one any more.
  void on_leaving() override;
  void set_name(const std::string& name);

  /// What was lent to the peer is dropped, since it may have been used.
  void on_peer_lost(Rank peer) override;
  void on_stop() override;
  void add_stats(Stats& stats) const override;

 private:
  using Ticket = std::pair<Rank, uint64_t>;
  /// An item's place in the queue.
  using Place = int64_t;

  struct Waiter {
    Ticket ticket;
    FuturePtr reply;
    Bundle item = {};
  };

  /// Waiters in the order of their coming.
  class Line {
   public:
    size_t size() const { return waiters_.size(); }
    void add(Waiter waiter);
    /// The line must not be empty.
    Waiter take_first();
    /// Takes those whose tickets are from `first` to `last`.
    std::vector<Waiter> take(const Ticket& first, const Ticket& last);

   private:
    std::map<uint64_t, Waiter> waiters_;
    std::map<Ticket, uint64_t> numbers_;
    uint64_t added_ = 0;
  };

  /// What is to be done once the lock is released.
  struct Effects {
    std::vector<std::pair<FuturePtr, Value>> replies;
    std::vector<Bundle> dropped;
  };

  /// Changes the state under the lock, serves the waiters that can be served, and then replies.
  void update(c10::function_ref<void(Effects&)> change);
  FuturePtr wait_in(Line& line, uint64_t ticket, Bundle item);
  // These need the lock.
  void serve_waiters(Effects& effects);
  void end_tickets(const Ticket& first, const Ticket& last, bool are_taken, Effects& effects);

  const std::shared_ptr<Runtime> agent_;
  const size_t capacity_;
  uint64_t number_ = 0;

  mutable std::mutex mutex_;
  std::string name_;
  std::map<Place, Bundle> items_;
  std::map<Ticket, std::pair<Place, Bundle>> loans_;
  Place next_place_ = 0;
  /// Items that are put back come before all others, in the order of their return.
  Place next_place_for_returns_ = std::numeric_limits<Place>::min();
  Line pushes_;
  Line pops_;
  bool is_closed_ = false;
  bool is_closed_for_good_ = false;
};

template <auto Method>
const FunctionInfo& QueueState::method() {
  static const auto& info = *new FunctionInfo("Queue::" + member_name(typeid(FunctionTag<Method>)));
  return info;
}

}  // namespace tensorcall::detail
