#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include <tensorcall/agent/future_state.h>

namespace tensorcall::detail {

/// Lets the users of one object in, one at a time and in the order that they came.
///
/// While the one inside waits on a future, calls that it caused may enter, and must leave before it
/// goes on. So turns form a stack, and a call may enter if its chain has the token of the top one.
/// It also may if it comes from a call that is inside another object of that turn's thread, since
/// the thread cannot go on until that one has left.
///
/// Any thread may call any method. One lock guards all turnstiles, because a thread that holds
/// turns at several objects has to get them all back at once.
class Turnstile : public std::enable_shared_from_this<Turnstile> {
 public:
  class Turn;
  class Holding;

  /// Is given the turn. It runs on whichever thread opened the way, so it must not block.
  using Admit = std::function<void(Turn)>;

  /// `identity` tells this turnstile's tokens from others'. Nobody enters before `opened` is done.
  Turnstile(uint32_t identity, FuturePtr opened);

  /// Queues a call. It keeps its place until its `gate`, which may be null, is done.
  void enter(CallChain chain, const FuturePtr& gate, Admit admit);
  /// Queues this thread. Empty if its turn has not come by the deadline.
  std::optional<Turn> wait_for_turn(const CallChain& chain, Deadline deadline);
  bool is_held_by_this_thread() const;

 private:
  class Holder;

  struct Frame {
    uint64_t token;
    /// Set while the turn's thread waits.
    Holder* waiter = nullptr;
  };

  struct Entrant {
    CallChain chain;
    FuturePtr gate;
    Admit admit;
  };

  void admit_next();
  std::deque<Entrant>::iterator next_entrant();
  CallChain extend(CallChain chain, uint64_t token) const;
  void leave();

  const uint32_t identity_;
  const FuturePtr opened_;
  bool watching_opened_ = false;
  uint32_t turns_given_ = 0;
  std::deque<Entrant> queue_;
  std::list<Frame> stack_;
  /// Behind the device work of the last that was inside. It belongs to the one who is now.
  Fence fence_;
};

/// The right to use the object. It ends when this is destroyed.
class Turnstile::Turn {
 public:
  Turn(Turn&&) noexcept = default;
  Turn& operator=(Turn&&) = delete;
  ~Turn();

  /// The entrant's chain and this turn's token, for the calls made during the turn.
  const CallChain& chain() const { return chain_; }

 private:
  friend class Turnstile;
  friend class Holding;
  Turn(std::shared_ptr<Turnstile> turnstile, Frame& frame, CallChain chain);

  std::shared_ptr<Turnstile> turnstile_;
  Frame* frame_;
  CallChain chain_;
};

/// Ties a turn to this thread, so that the thread's waits let caused calls in, and its work on
/// devices follows that of the turn before. Holdings nest like local variables.
class Turnstile::Holding {
 public:
  explicit Holding(Turn turn);
  Holding(const Holding&) = delete;
  Holding& operator=(const Holding&) = delete;
  ~Holding();

  const CallChain& chain() const { return turn_.chain(); }

 private:
  std::unique_lock<std::mutex> lock_unless_outermost() const;

  Turn turn_;
  std::unique_ptr<Holder> outermost_;  // Set in the thread's first holding only.
};

}  // namespace tensorcall::detail
