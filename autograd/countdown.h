#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/autograd/reentry.h>

namespace tensorcall::detail {

/// One worker's part of the graph in one pass. Marking counts the gradients that each node will
/// get. After that, a node whose count has run down to zero runs once, with its hooks.
///
/// A node runs on the streams of its forward operation. What comes in and what departs is ordered
/// on the caller's current ones, which in the end wait for all the others.
///
/// All marking comes before any running. One thread at a time may use it, with gradients off.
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

  void release_roots();
  /// Takes the one gradient of a marked send.
  void deliver(uint64_t index, at::Tensor gradient);
  /// Returns how many deliveries no step has started on. Steps take them in order.
  size_t queued_deliveries() const;

  bool runnable() const;
  /// Returns whether the next step may run code other than this library's: an operator's, or a
  /// hook.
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
