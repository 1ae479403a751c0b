#pragma once

#include <condition_variable>
#include <mutex>
#include <vector>

#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/rref/turn_scheduler.h>

namespace tensorcall::detail {

/// Guards all turnstiles and holders.
extern std::mutex turnstiles_mutex;

/// The turns that one thread holds. It opens them to caused work while the thread waits, and takes
/// them all back at once.
class Holder final : public WaitObserver {
 public:
  struct Held {
    Turnstile* turnstile;
    Turnstile::Frame* frame;
  };

  /// Null unless this thread holds a turn.
  static Holder* of_this_thread();

  Holder();
  ~Holder() override;

  /// Takes the turns back if the wait is over and nobody is inside any of them. Needs the lock.
  void resume_if_possible();
  /// The tokens of the calls that are inside any of the turns. Needs the lock.
  std::vector<uint64_t> tokens_inside() const;

  /// Only its own thread changes these, and under the lock while it has a turn that may be waiting.
  std::vector<Held> held;
  /// The future of the latest wait, whether the thread needs it, and a number for that wait.
  std::weak_ptr<WaitNode> awaited;
  bool needs_awaited = false;
  uint64_t wait_number = 0;
  /// While its thread is in `wait_for_turn`, where the turn will be put. Only that thread uses it.
  FutureState* awaited_turn = nullptr;

 private:
  /// `makers` are the turns in which the awaited futures that no call completes were made.
  static Turnstile::Needs needs_of(const Turnstile::Frame& frame,
                                   const std::vector<uint64_t>& makers);

  void before_wait(const Wait& wait) override;
  void after_wait() override;
  void hold_awaited_turn(std::unique_lock<std::mutex>& lock);
  void mark_waiting(bool waiting);

  bool wants_to_resume_ = false;
  std::condition_variable resumed_;
};

/// Closes a future that waits for a turn. Returns the turn if it has come. One that comes later is
/// destroyed, which passes it on.
Turn* take_turn_if_given(FutureState& admitted);

}  // namespace tensorcall::detail
