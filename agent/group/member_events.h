#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include <tensorcall/agent/runtime/worker.h>

namespace tensorcall::detail {

class AgentCore;

struct MemberCallbacks {
  std::function<void(const WorkerInfo&)> on_join;
  std::function<void(const PeerLoss&)> on_loss;
};

/// Runs the user's callbacks for joins and losses on the pool, in order and one at a time.
/// Any thread may call any method.
class MemberEvents {
 public:
  MemberEvents(AgentCore& agent, MemberCallbacks callbacks)
      : agent_(agent), callbacks_(std::move(callbacks)) {}

  /// Events wait for this, since a worker that is still joining must make no calls.
  void start();
  void post_join(const WorkerInfo& worker);
  void post_loss(const PeerLoss& loss);
  /// Once the agent's threads are gone: lets go of what the callbacks hold.
  void release() { callbacks_ = {}; }

 private:
  void post(std::function<void()> event);
  void run();

  AgentCore& agent_;
  MemberCallbacks callbacks_;
  std::mutex mutex_;
  std::deque<std::function<void()>> queue_;
  /// Whether `run` is still to come or under way.
  bool attended_ = true;
};

}  // namespace tensorcall::detail
