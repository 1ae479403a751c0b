#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include <tensorcall/agent/calls/membership.h>
#include <tensorcall/agent/runtime/runtime.h>

namespace tensorcall::detail {

struct MemberCallbacks {
  std::function<void(const WorkerInfo&)> on_join;
  std::function<void(const PeerLoss&)> on_loss;
};

/// Reports joins and losses: in the log, in the trace, and to the user's callbacks, which run on
/// the pool in order and one at a time. Any thread may call any method.
class MemberEvents {
 public:
  /// `tell_services` is called for each join, on the thread that receives.
  MemberEvents(Runtime& runtime, const Membership& members, MemberCallbacks callbacks,
               std::function<void(Rank)> tell_services)
      : runtime_(runtime),
        members_(members),
        callbacks_(std::move(callbacks)),
        tell_services_(std::move(tell_services)) {}

  /// The callbacks wait for this, since a worker that is still joining must make no calls.
  void start();
  void report_join(Rank peer);
  /// The membership must have the cause already.
  void report_loss(Rank peer);
  /// Lets go of what the callbacks hold, once the agent's threads are gone.
  void release() { callbacks_ = {}; }

 private:
  void record(TraceKind kind, Rank peer, const std::string& text) const;
  void post(std::function<void()> event);
  void run();

  Runtime& runtime_;
  const Membership& members_;
  MemberCallbacks callbacks_;
  const std::function<void(Rank)> tell_services_;
  std::mutex mutex_;
  std::deque<std::function<void()>> queue_;
  /// This is set while `run` is still to come or under way.
  bool attended_ = true;
};

}  // namespace tensorcall::detail
