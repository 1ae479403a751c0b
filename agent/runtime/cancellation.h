#pragma once

#include <atomic>
#include <memory>

#include <tensorcall/agent/runtime/wait_node.h>

namespace tensorcall::detail {

/// Records whether the caller of a request has given up on it. It is also the request's node in the
/// wait-for graph. Any thread may call any method.
class Cancellation final : public WaitNode {
 public:
  bool happened() const { return happened_; }
  bool cancel() override;
  /// The caller's deadline has passed, which is sooner than the callee's if the request was held
  /// up.
  bool expired() const { return expired_; }
  void expire() { expired_ = true; }
  void set_deadline(Deadline deadline) { deadline_.store(deadline, std::memory_order_relaxed); }
  /// Returns whether the call was cancelled or has expired, or its deadline has passed.
  bool caller_gave_up() const { return happened_ || expired_ || Clock::now() >= deadline_.load(); }

  /// Has a call that the request's handler made cancelled along with it.
  void pass_on_to(const std::shared_ptr<WaitNode>& call);

 private:
  std::atomic<bool> happened_ = false;
  std::atomic<bool> expired_ = false;
  std::atomic<Deadline> deadline_ = kNoDeadline;
  Nodes nested_;
};

}  // namespace tensorcall::detail
