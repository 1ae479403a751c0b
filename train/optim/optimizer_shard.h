#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <tensorcall/rref/rref.h>
#include <tensorcall/train/optim/optimizer_types.h>

namespace tensorcall::detail {

/// A parameter, and its place in the driver's list.
struct NumberedParameter {
  int64_t index;
  RRef<at::Tensor> ref;
};

/// One owner's part of a DistributedOptimizer. It lives behind an RRef, so its methods take turns.
/// Since other optimizers may have the same parameters, one lock for the process also guards the
/// weights.
class OptimizerShard {
 public:
  /// A checkpoint that has been found to fit.
  struct Staged {
    std::unique_ptr<torch::optim::Optimizer> optimizer;
    std::vector<SavedParameter> saved;
  };

  OptimizerShard(const std::vector<NumberedParameter>& parameters, OptimizerRecipe recipe);

  static void add_to(Registry& registry);

  // These two use the gradients of the context that they are called in.

  double squared_gradient_norm() const;
  void step(std::optional<double> learning_rate, double gradient_scale);

  std::vector<SavedParameter> save() const;
  /// Changes nothing, so that no owner loads a checkpoint that another refuses.
  RRef<Staged> stage(std::vector<SavedParameter> saved) const;
  void commit(const RRef<Staged>& staged);

 private:
  /// The optimizer works on `twin`, which shares the weight's memory but has a `grad` of its own.
  struct Weight {
    at::Tensor tensor;
    at::Tensor twin;
  };

  std::unique_ptr<torch::optim::Optimizer> make_optimizer() const;
  /// Points the twins at the weights' memory, which a cast or a move of the module replaces.
  void follow_weights() const;

  OptimizerRecipe recipe_;
  /// Each once, however often the driver listed it.
  std::vector<Weight> weights_;
  /// The twins as the driver listed them.
  std::vector<LocalParameter> listed_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
};

}  // namespace tensorcall::detail
