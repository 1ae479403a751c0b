#pragma once

#include <condition_variable>
#include <mutex>
#include <vector>

#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/rref/turn_scheduler.h>

namespace tensorcall::detail {

/// The ways in which a thread, or a continuation, takes its turn at an object.
class ObjectLock final : public TurnScheduler {
 public:
  using TurnScheduler::TurnScheduler;

  /// Queues this thread. Returns nothing if its turn has not come by the deadline. Throws a
  /// UsageError if it never could, unless the thread can do without the turn.
  std::optional<Turn> wait_for_turn(const CallChain& chain, Deadline deadline,
                                    bool is_needed = true);
  void continue_in_turn(CallScope scope, std::shared_ptr<WaitNode> outcome,
                        Task continuation) override;
  bool is_held_by_this_thread() const;
};

/// The turns that one thread holds. It opens them to caused work while the thread waits, and takes
/// them all back at once.
class HeldTurns final : public WaitObserver, public TurnScheduler::Waiter {
 public:
  struct Held {
    TurnScheduler* scheduler;
    TurnScheduler::Frame* frame;
  };

  /// Returns null unless this thread holds a turn.
  static HeldTurns* of_this_thread();

  HeldTurns();
  ~HeldTurns() override;

  void resume_if_possible() override;
  std::vector<uint64_t> tokens_inside() const override;

  /// Only its own thread changes this, and under the lock while it has a turn that may be waiting.
  std::vector<Held> held;
  /// `wait_for_turn` gets its turn through this. Only this thread uses it.
  FutureState* awaited_turn = nullptr;

 private:
  /// `makers` are the turns in which the awaited futures that no call completes were made.
  static TurnScheduler::Needs needs_of(const TurnScheduler::Frame& frame,
                                       const std::vector<uint64_t>& makers);

  void before_wait(const Wait& wait) override;
  void after_wait() override;
  void hold_awaited_turn(std::unique_lock<std::mutex>& lock);
  void mark_waiting(bool waiting);

  bool wants_to_resume_ = false;
  std::condition_variable resumed_;
};

/// Ties a turn to this thread, so that the thread's waits let caused calls in, and its work on
/// devices follows that of the turn before. Guards nest like local variables.
class TurnGuard {
 public:
  explicit TurnGuard(Turn turn);
  TurnGuard(const TurnGuard&) = delete;
  TurnGuard& operator=(const TurnGuard&) = delete;
  ~TurnGuard();

  /// Makes the calls of work in that scope part of this turn. So are its continuations, unless it
  /// is in a method of another object already.
  void extend(CallScope& scope) const;
  /// Returns whether the turn came while another turn at the object waits.
  bool is_inside_another() const { return turn_.frame_->is_inside_another; }

 private:
  std::unique_lock<std::mutex> lock_unless_outermost() const;

  Turn turn_;
  std::unique_ptr<HeldTurns> outermost_;  // Set in the thread's first guard only.
};

}  // namespace tensorcall::detail
