#pragma once

// In a training step the autograd graph is cut between any two stages, so that each stage runs its
// backward passes when its schedule says. The gradients of the tensors at a cut travel as values.

#include <vector>

#include <tensorcall/autograd/reentry.h>
#include <tensorcall/train/modules/portable_tensor.h>
#include <tensorcall/train/pipeline/micro_batch.h>

namespace tensorcall::detail {

/// One for each tensor of a micro-batch that requires gradients, in the order of `tensors_of`. It
/// is undefined if the loss does not depend on that tensor.
using CutGradients = std::vector<PortableTensor>;

/// The side of a cut that sends the micro-batch.
class GraphOutputs {
 public:
  /// Takes the graph off the tensors, which then are leaves. Send them with gradients off, so that
  /// the context does not record them.
  void detach(MicroBatch& batch);
  /// Adds the gradients of all that was detached to the leaves behind it, in this thread's context.
  void backward(CutGradients gradients) const;

 private:
  std::vector<torch::autograd::Edge> edges_;
};

/// The side of a cut that receives the micro-batch.
class GraphInputs {
 public:
  /// Starts a graph at the tensors. They can be changed in place afterwards.
  void attach(MicroBatch& batch);
  /// Removes their gradients from this thread's context.
  CutGradients take_gradients() const;

 private:
  std::vector<at::Tensor> leaves_;
};

}  // namespace tensorcall::detail
