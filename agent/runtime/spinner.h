#pragma once

#include <atomic>

#include <c10/util/FunctionRef.h>

#include <tensorcall/base/time.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

/// Lets a thread that is about to sleep poll the transport for a moment first. What it waits for
/// often comes sooner than a sleeping thread could be woken. Where that keeps failing, because the
/// work is long or the cores are taken, it is tried less and less often.
///
/// The two sides of a burst of calls wait longer for each other. So each call earns the spinner
/// about as much time as the call itself takes, to be used on top of that moment.
///
/// Any thread may use it. The counters only steer, so races on them do no harm.
class Spinner {
 public:
  /// While one exists, the spinner polls for milliseconds. That suits workers that hand each other
  /// work of that length: the kernel often wakes a sleeper on the sender's core, where it waits
  /// although another core is idle.
  class Patience {
   public:
    explicit Patience(Spinner& spinner) : spinner_(spinner) { ++spinner_.patience_; }
    Patience(const Patience&) = delete;
    Patience& operator=(const Patience&) = delete;
    ~Patience() { --spinner_.patience_; }

   private:
    Spinner& spinner_;
  };

  explicit Spinner(Transport& transport) : transport_(transport) {}

  /// `bytes` is the size of what this side has sent of the call.
  void note_call(uint64_t bytes);
  /// Returns whether `ready` came true. It starts no new round once the deadline has passed.
  bool spin_until(c10::function_ref<bool()> ready, Deadline deadline = kNoDeadline);

 private:
  void back_off(int most_skips);

  Transport& transport_;
  std::atomic<bool> busy_ = false;
  /// The last yield has found no other thread on its core. This belongs to the thread that spins.
  bool has_core_ = false;
  std::atomic<int> patience_ = 0;
  std::atomic<Clock::duration> earned_ = {};
  std::atomic<int> penalty_ = 0;
  std::atomic<int> skips_left_ = 0;
};

}  // namespace tensorcall::detail
