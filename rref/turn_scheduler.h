#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include <tensorcall/agent/calls/server.h>
#include <tensorcall/rref/turn_queue.h>

namespace tensorcall::detail {

struct ObjectHost;

/// This guards all schedulers, and all that threads know of the turns that they hold.
extern std::mutex turns_mutex;

/// Lets the users of one object in, one at a time. Each caller's come in its own order, and the
/// callers are served in rotation.
///
/// While the one inside waits on a future, calls that it caused may enter, and must leave before it
/// goes on. So turns form a stack, and a call may enter if its chain has the token of the top one.
/// It also may if it comes from a call that is inside another object of that turn's thread, since
/// the thread cannot go on until that one has left. Continuations enter only if one of them may
/// have to complete that future.
///
/// Any thread may call any method. One lock guards all schedulers, because a thread that holds
/// turns at several objects has to get them all back at once.
class TurnScheduler : public Turns, public std::enable_shared_from_this<TurnScheduler> {
 public:
  /// One wait of one turn.
  struct Blocker {
    uint64_t token;
    /// This tells the wait from the turn's others.
    uint64_t wait;
    /// This is null if there is no turn yet, and requests wait for the object's creation.
    const std::string* name;
    std::weak_ptr<WaitNode> awaited;
  };

  /// `identity` tells this object's tokens from others'. Nobody enters before `open`, which
  /// comes when `creation` has finished.
  TurnScheduler(const ObjectHost& host, uint32_t identity, std::weak_ptr<WaitNode> creation);
  void open();

  /// Returns the token that stands for the object's construction, which comes before every turn.
  uint64_t construction_token() const { return uint64_t{identity_} << 32U; }

  void enter(TurnRequest request);

  /// Returns what keeps that request out, if it is a wait that only its future can end.
  std::optional<Blocker> blocker_of(TurnQueue::Place place);
  /// The blocker waits for that request, in the end. A call is refused for this reason, and a
  /// continuation is let in.
  void break_deadlock(TurnQueue::Place place, uint64_t wait, const std::string& reason);

 private:
  friend class HeldTurns;
  friend class TurnGuard;
  friend class ObjectLock;
  friend class Turn;
  using Lock = std::unique_lock<std::mutex>;

  /// Which continuations may have to run before a turn's wait can end.
  enum class Needs : uint8_t { NoContinuation, OwnContinuations, AnyContinuation };

  /// A thread that holds turns, as the scheduler sees it while that thread waits.
  struct Waiter {
    virtual ~Waiter() = default;
    /// Takes the turns back if the wait is over and nobody is inside any of them.
    virtual void resume_if_possible() = 0;
    /// Returns the tokens of the calls that are inside any of the turns.
    virtual std::vector<uint64_t> tokens_inside() const = 0;

    /// These are the future of the latest wait, whether the thread needs it, and the wait's number.
    std::weak_ptr<WaitNode> awaited;
    bool needs_awaited = false;
    uint64_t wait_number = 0;
  };

  struct Frame {
    uint64_t token;
    /// This differs only in a continuation, whose method's earlier calls may come back too.
    uint64_t first_turn;
    const std::string* name;
    bool is_inside_another;
    /// This is set while the turn's thread waits.
    Waiter* waiter = nullptr;
    Needs needs = Needs::NoContinuation;
  };

  void admit_next();
  /// Releases the lock.
  void admit(TurnRequest request, Lock& lock);
  void leave();
  void check_for_deadlock(uint64_t wait);

  // These need the lock.
  bool may_start(const TurnRequest& request);
  std::optional<TurnQueue::Place> next_request();
  std::optional<TurnQueue::Place> first_needed_by(const Frame& top) const;
  std::optional<Blocker> top_blocker() const;
  void schedule_deadlock_check(uint64_t wait);
  CallChain extend(CallChain chain, const Frame& frame) const;

  const ObjectHost& host_;
  const ForkGuard fork_guard_;
  const uint32_t identity_;
  const std::weak_ptr<WaitNode> creation_;
  bool is_open_ = false;
  bool deadlock_check_scheduled_ = false;
  uint32_t turns_given_ = 0;
  TurnQueue queue_;
  /// The callers whose requests stay out until they have taken some of their replies.
  std::set<Rank> held_lines_;
  std::list<Frame> stack_;
  /// This follows the device work of the last turn. It belongs to the turn that is under way.
  Fence fence_;
};

/// What the objects of one worker share.
struct ObjectHost {
  Runtime& runtime;
  Server& server;
  const ExceptionTypes& exceptions;
  Rank rank;
  /// This is called, with no lock held, for a turn that has long waited while others queue.
  std::function<void(const TurnScheduler::Blocker&)> search_for_deadlock;
};

/// The right to use an object. It ends when this is destroyed.
class Turn {
 public:
  Turn(Turn&&) noexcept = default;
  Turn& operator=(Turn&&) = delete;
  ~Turn();

 private:
  friend class TurnScheduler;
  friend class HeldTurns;
  friend class TurnGuard;
  Turn(std::shared_ptr<TurnScheduler> scheduler, TurnScheduler::Frame& frame, CallChain chain);

  std::shared_ptr<TurnScheduler> scheduler_;
  TurnScheduler::Frame* frame_;
  /// The request's chain and this turn's token.
  CallChain chain_;
};

}  // namespace tensorcall::detail
