#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/autograd/reentry.h>

namespace tensorcall::detail {

/// One worker's part of the graph in one pass. Marking counts the gradients that each node will
/// get. A node whose count has run down to zero runs once, with its hooks.
///
/// Until `end_marking`, a mark for one of the sends that have none yet can raise a count. So a node
/// runs before that only if it lies above all those sends, where they cannot lead. It must also be
/// free of users' code, which might wait for a worker that waits for this one's marks. The next
/// node is never passed over, so the order of the nodes does not depend on when the marks come.
///
/// A node runs on the streams of its forward operation. What comes in and what departs is ordered
/// on the caller's current ones, which in the end wait for all the others.
///
/// One thread at a time may use it, with gradients off.
class Countdown {
 public:
  /// The gradient of a received tensor, which may be undefined.
  struct Departure {
    Send send;
    at::Tensor gradient;
  };

  Countdown(std::shared_ptr<Tape> tape, bool retain_graph, NestedPass run_nested);
  Countdown(const Countdown&) = delete;
  Countdown& operator=(const Countdown&) = delete;
  ~Countdown();

  // Each returns the received tensors that it reached for the first time.
  std::vector<Send> mark_roots(Roots roots);
  std::vector<Send> mark_sends(const std::vector<uint64_t>& indices);

  /// Returns whether no further mark can come, as every send from before the pass has had one.
  bool are_all_sends_marked() const;
  void end_marking();

  /// Returns whether a send is marked, and has yet to get its gradient.
  bool awaits(uint64_t index) const;
  /// Takes the one gradient of such a send.
  void deliver(uint64_t index, at::Tensor gradient);
  /// Returns how many deliveries no step has started on. Steps take them in order.
  size_t queued_deliveries() const;

  bool runnable() const;
  /// Returns whether the next step may run a user's code, and so needs a graph task of libtorch's.
  bool next_step_is_foreign() const;
  /// Runs at most one node. It throws what the node or a hook throws.
  std::optional<Departure> step();
  /// Returns the name of the node that made `step` throw, or nothing if none was running.
  std::string failed_node() const;
  /// Returns whether every marked node has run, and all that was left for the end.
  bool finished() const;

  const std::shared_ptr<Tape>& tape() const;
  /// Makes `work` a step that follows this worker's last node. A pass that fails first drops it.
  void at_end(std::function<void()> work);

 private:
  struct Graph;
  std::unique_ptr<Graph> graph_;
};

}  // namespace tensorcall::detail
