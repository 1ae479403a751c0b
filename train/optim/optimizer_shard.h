#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <tensorcall/autograd/backward_traces.h>
#include <tensorcall/train/modules/module_weights.h>
#include <tensorcall/train/optim/optimizer_recipe.h>

namespace tensorcall::detail {

/// A parameter, and its place in the driver's list.
struct NumberedParameter {
  int64_t index;
  RRef<at::Tensor> ref;
};

/// What a context holds for one owner's parameters.
struct GradientSurvey {
  /// Whether any of them requires a gradient, and whether any has one.
  bool is_trainable = false;
  bool has_gradient = false;
  BackwardTraces traces = {};
};

/// One owner's part of a DistributedOptimizer. It lives behind an RRef, so its methods take turns.
/// Whatever reads or writes the weights also takes their turns, and one lock for the process, since
/// other optimizers may have other references to the same tensors.
class OptimizerShard {
 public:
  struct GroupRecipe {
    std::vector<NumberedParameter> parameters;
    OptimizerRecipe recipe;
  };

  /// This owner's parameters of one group, with an optimizer of their own.
  struct Group {
    OptimizerRecipe recipe;
    /// As the driver listed them. Each tensor is the twin that the optimizer works on: it shares
    /// the weight's memory, but has a `grad` of its own.
    std::vector<LocalParameter> listed = {};
    /// Each once, however often the driver listed it.
    std::vector<at::Tensor> twins = {};
    OptimizerPtr optimizer = nullptr;
  };

  explicit OptimizerShard(std::vector<GroupRecipe> groups);

  static void add_to(Registry& registry);

  // These three use the gradients of the context that they are called in.

  GradientSurvey survey() const;
  double squared_gradient_norm() const;
  /// `rates` has one for each group, or none if the options' own apply.
  GradientSurvey step(const std::vector<double>& rates, double gradient_scale);

  // A driver in Python saves and loads a shard with these. Its shards have one group, and one of
  // libtorch's optimizers.

  std::vector<std::vector<int64_t>> shapes() const;
  std::vector<std::map<std::string, at::Tensor>> state() const;
  void load_state(std::vector<std::map<std::string, at::Tensor>> entries);

  // The rest is for checkpoints, in the shard's turn.

  std::vector<Group>& groups() { return groups_; }
  /// The weights of all groups, as the driver listed them.
  const std::vector<at::Tensor>& listed_weights() const { return listed_weights_; }
  /// The references whose turns guard the weights.
  const std::vector<RefHandlePtr>& refs() const { return refs_; }
  /// Points the twins at the weights' memory, which a cast or a move of the module replaces.
  void follow_weights() const;

 private:
  struct Weight {
    at::Tensor tensor;
    at::Tensor twin;
    const Group* group;
  };

  void apply_gradients(double scale);

  std::vector<Group> groups_;
  std::vector<Weight> weights_;
  std::vector<at::Tensor> listed_weights_;
  std::vector<RefHandlePtr> refs_;
};

/// Calls `use` in the turns of these references, and while no step of this process runs.
void with_weights_locked(const std::vector<RefHandlePtr>& refs, c10::function_ref<void()> use);

/// Makes a backward pass that saved the weight fail, where it would use the changed values.
/// libtorch's C++ optimizers do not all count their changes.
void mark_changed(const at::Tensor& weight);

/// An owner's answer to the construction of its shard.
struct ShardReport {
  struct Origin {
    /// A place in `models`, or -1 for a tensor that came from no module.
    int64_t model = -1;
    uint64_t place = 0;
    std::string name = {};
  };

  RRef<OptimizerShard> shard;
  /// The learning rate of each group's options, where the group's optimizer can tell it.
  std::vector<std::optional<double>> rates;
  /// For each parameter, as the driver listed them.
  std::vector<Origin> origins;
  std::vector<std::vector<ModuleLink>> models;
};

}  // namespace tensorcall::detail
