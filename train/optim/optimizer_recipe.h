#pragma once

// What an owner needs to know of a type of optimizer in order to build, save and load one.

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <torch/optim/optimizer.h>

namespace tensorcall::detail {

/// A parameter as its owner's optimizer has it.
struct LocalParameter {
  /// Its place in the driver's list.
  int64_t index;
  at::Tensor tensor;
};

/// What an optimizer keeps between steps.
struct OptimizerState {
  /// One of libtorch's has named tensors for each parameter, in the order of the parameters.
  std::vector<std::map<std::string, at::Tensor>> entries = {};
  /// A user's has what its `save` writes.
  std::optional<c10::IValue> archive = {};
};

/// Moves an optimizer's state to and from a checkpoint. Both throw a std::runtime_error that gives
/// the cause.
struct StateFormat {
  /// The tensors may be the optimizer's own.
  OptimizerState (*save)(const torch::optim::Optimizer&, const std::vector<LocalParameter>&);
  /// The optimizer takes the tensors over.
  void (*load)(torch::optim::Optimizer&, const std::vector<LocalParameter>&, const OptimizerState&);
};

using OptimizerPtr = std::shared_ptr<torch::optim::Optimizer>;

/// An optimizer's type with its options.
struct OptimizerRecipe {
  std::function<OptimizerPtr(std::vector<at::Tensor>)> make;
  StateFormat state;
  /// The bytes of the members that its `save` cannot know of. It is null if there are none.
  std::string (*unsaved_members)(const torch::optim::Optimizer&) = nullptr;
};

}  // namespace tensorcall::detail
