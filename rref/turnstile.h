#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include <tensorcall/rref/entrant_queue.h>

namespace tensorcall::detail {

class Holder;

/// Lets the users of one object in, one at a time. Each caller's come in its own order, and the
/// callers are served in rotation.
///
/// While the one inside waits on a future, calls that it caused may enter, and must leave before it
/// goes on. So turns form a stack, and a call may enter if its chain has the token of the top one.
/// It also may if it comes from a call that is inside another object of that turn's thread, since
/// the thread cannot go on until that one has left. Continuations enter only if one of them may
/// have to complete that future.
///
/// Any thread may call any method. One lock guards all turnstiles, because a thread that holds
/// turns at several objects has to get them all back at once.
class Turnstile final : public Turns, public std::enable_shared_from_this<Turnstile> {
 public:
  /// One wait of one turn.
  struct Blocker {
    uint64_t token;
    /// Tells this wait from the turn's others.
    uint64_t wait;
    /// Null if there is no turn yet, and entrants wait for the object's creation.
    const std::string* name;
    std::weak_ptr<WaitNode> awaited;
  };

  /// `identity` tells this turnstile's tokens from others'. Nobody enters before `open`, which
  /// comes when `creation` has finished.
  Turnstile(AgentCore& agent, uint32_t identity, std::weak_ptr<WaitNode> creation);
  void open();

  /// Stands for the object's construction, which comes before every turn.
  uint64_t construction_token() const { return uint64_t{identity_} << 32U; }

  void enter(Entrant entrant);
  /// Queues this thread. Empty if its turn has not come by the deadline. Throws a UsageError if it
  /// never could.
  std::optional<Turn> wait_for_turn(const CallChain& chain, Deadline deadline);
  void continue_in_turn(CallScope scope, std::shared_ptr<WaitNode> outcome,
                        Task continuation) override;
  bool is_held_by_this_thread() const;

  /// What keeps that entrant out, if it is a wait that only its future can end.
  std::optional<Blocker> blocker_of(EntrantQueue::Place place);
  /// The blocker waits for that entrant, in the end. A call is refused for this reason, and a
  /// continuation is let in.
  void break_deadlock(EntrantQueue::Place place, uint64_t wait, const std::string& reason);

 private:
  friend class Holder;
  friend class Holding;
  friend class Turn;
  using Lock = std::unique_lock<std::mutex>;

  /// Which continuations may have to run before a turn's wait can end.
  enum class Needs : uint8_t { NoContinuation, OwnContinuations, AnyContinuation };

  struct Frame {
    uint64_t token;
    /// The same, except in a continuation. Calls that its method made earlier may come back too.
    uint64_t first_turn;
    const std::string* name;
    bool is_inside_another;
    /// Set while the turn's thread waits.
    Holder* waiter = nullptr;
    Needs needs = Needs::NoContinuation;
  };

  void admit_next();
  /// Releases the lock.
  void admit(Entrant entrant, Lock& lock);
  void leave();
  void check_for_deadlock(uint64_t wait);

  // These need the lock.
  bool may_start(const Entrant& entrant);
  std::optional<EntrantQueue::Place> next_entrant();
  std::optional<EntrantQueue::Place> first_needed_by(const Frame& top) const;
  std::optional<Blocker> top_blocker() const;
  void schedule_deadlock_check(uint64_t wait);
  CallChain extend(CallChain chain, const Frame& frame) const;

  AgentCore& agent_;
  const ForkGuard fork_guard_;
  const uint32_t identity_;
  const std::weak_ptr<WaitNode> creation_;
  bool is_open_ = false;
  bool deadlock_check_scheduled_ = false;
  uint32_t turns_given_ = 0;
  EntrantQueue queue_;
  /// The callers whose entrants stay out until they have taken some of their replies.
  std::set<Rank> held_lines_;
  std::list<Frame> stack_;
  /// Behind the device work of the last that was inside. It belongs to the one who is now.
  Fence fence_;
};

/// The right to use an object. It ends when this is destroyed.
class Turn {
 public:
  Turn(Turn&&) noexcept = default;
  Turn& operator=(Turn&&) = delete;
  ~Turn();

 private:
  friend class Turnstile;
  friend class Holder;
  friend class Holding;
  Turn(std::shared_ptr<Turnstile> turnstile, Turnstile::Frame& frame, CallChain chain);

  std::shared_ptr<Turnstile> turnstile_;
  Turnstile::Frame* frame_;
  /// The entrant's chain and this turn's token.
  CallChain chain_;
};

/// Ties a turn to this thread, so that the thread's waits let caused calls in, and its work on
/// devices follows that of the turn before. Holdings nest like local variables.
class Holding {
 public:
  explicit Holding(Turn turn);
  Holding(const Holding&) = delete;
  Holding& operator=(const Holding&) = delete;
  ~Holding();

  /// Makes the calls of work in that scope part of this turn. So are its continuations, unless it
  /// is in a method of another object already.
  void mark(CallScope& scope) const;
  /// Whether the turn came while another turn at the object waits.
  bool is_inside_another() const { return turn_.frame_->is_inside_another; }

 private:
  std::unique_lock<std::mutex> lock_unless_outermost() const;

  Turn turn_;
  std::unique_ptr<Holder> outermost_;  // Set in the thread's first holding only.
};

}  // namespace tensorcall::detail
