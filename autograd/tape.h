#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include <tensorcall/autograd/backward_traces.h>
#include <tensorcall/autograd/leaf_gradient.h>
#include <tensorcall/autograd/receive_node.h>

namespace tensorcall::detail {

/// One worker's part of a context: where each tensor that it sent came from, and its leaves'
/// gradients. Any thread may call any method.
class Tape {
 public:
  /// Keeps the tensors' gradient edges, which a later change in place does not affect. Returns the
  /// index of the first; the others follow it.
  uint64_t record(const std::vector<at::Tensor>& sent);
  /// Throws a ProtocolError if there is no such send.
  torch::autograd::Edge edge_of(uint64_t index) const;
  uint64_t send_count() const;
  /// Returns a topological number above that of every node which the first `count` sends lead to.
  uint64_t height_above(uint64_t count) const;

  /// Gives a tensor that has just been decoded its receive node. A null tape is that of a context
  /// that has closed.
  static void adopt(const std::shared_ptr<Tape>& tape, at::Tensor& received, Send send);

  void accumulate(const at::Tensor& leaf, at::Tensor gradient);
  /// Puts `gradient`, which may be undefined, in the place of what has been accumulated. A gradient
  /// that was read earlier does not change.
  void replace(const at::Tensor& leaf, at::Tensor gradient);
  /// Removes the leaf's gradient, and returns it. It is undefined if there was none.
  at::Tensor take(const at::Tensor& leaf);
  at::Tensor gradient(const at::Tensor& tensor) const;
  std::vector<autograd::LeafGradient> gradients() const;

  /// Notes that this worker has led a backward pass, which may leave it no gradient.
  void note_backward() { has_seen_backward_ = true; }
  BackwardTraces traces() const;

 private:
  struct Entry {
    autograd::LeafGradient value;
    /// This follows the work on the gradient.
    Fence fence;
  };

  /// Both need the lock. The caller's current streams wait for what `read` gives.
  void keep(const at::Tensor& leaf, at::Tensor gradient);
  static const autograd::LeafGradient& read(const Entry& entry);

  mutable std::mutex sends_mutex_;
  std::vector<torch::autograd::Edge> sends_;
  /// For each send, the height above it and all those before it.
  std::vector<uint64_t> heights_;
  /// This leads to every send so far.
  torch::autograd::Edge all_sends_;

  // This lock is apart, so that adding large gradients does not hold up calls.
  mutable std::mutex gradients_mutex_;
  std::unordered_map<const c10::TensorImpl*, Entry> gradients_;
  std::atomic<bool> has_seen_backward_ = false;
};

/// `total + part`, where either may be undefined or sparse. It reuses the memory of `total` if
/// that is the CPU's, and nothing else can see it.
at::Tensor add_gradients(at::Tensor total, at::Tensor part);

}  // namespace tensorcall::detail
