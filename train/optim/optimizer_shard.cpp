#include <mutex>
#include <unordered_map>

#include <ATen/autocast_mode.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/train/optim/optimizer_shard.h>

namespace tensorcall::detail {
namespace {

constinit std::mutex weights_mutex;

at::Tensor gradient_in_context(const at::Tensor& weight) {
  return autograd::gradient(autograd::current_context().value_or(0), weight);
}

double squared_norm(const at::Tensor& gradient) {
  at::Tensor values = gradient.is_sparse() ? gradient.coalesce().values() : gradient;
  // Squares overflow a half.
  values = values.to(c10::promoteTypes(values.scalar_type(), at::kFloat));
  const auto norm = at::linalg_vector_norm(values).item<double>();
  return norm * norm;
}

/// Makes a backward pass that saved the weight fail, where it would use the changed values.
/// libtorch's C++ optimizers do not all count their changes.
void mark_changed(const at::Tensor& weight) {
  weight.unsafeGetTensorImpl()->bump_version();
}

std::string shape_and_dtype(const at::Tensor& tensor) {
  return c10::str(tensor.scalar_type(), tensor.sizes());
}

void check_trainable(const at::Tensor& tensor, int64_t index) {
  const auto refuse = [index](const std::string& fault) {
    return UsageError("parameter " + std::to_string(index) + " is " + fault);
  };
  if (!tensor.defined()) {
    throw refuse("an undefined tensor");
  }
  if (!tensor.is_leaf()) {
    throw refuse("not a leaf of the graph, so it would never have a gradient");
  }
  if (tensor.layout() != at::kStrided) {
    throw refuse("not dense; only gradients may be sparse");
  }
}

}  // namespace

OptimizerShard::OptimizerShard(const std::vector<NumberedParameter>& parameters,
                               OptimizerRecipe recipe)
    : recipe_(std::move(recipe)) {
  if (parameters.empty()) {
    throw UsageError("an optimizer needs at least one parameter");
  }
  std::unordered_map<const c10::TensorImpl*, at::Tensor> twins;
  for (const auto& [index, ref] : parameters) {
    const at::Tensor tensor = ref.to_here();
    check_trainable(tensor, index);
    at::Tensor& twin = twins[tensor.unsafeGetTensorImpl()];
    if (!twin.defined()) {
      twin = tensor.variable_data();
      twin.set_requires_grad(tensor.requires_grad());
      weights_.push_back({tensor, twin});
    }
    listed_.push_back({index, twin});
  }
  optimizer_ = make_optimizer();
}

void OptimizerShard::add_to(Registry& registry) {
  registry.add<&OptimizerShard::squared_gradient_norm, &OptimizerShard::step, &OptimizerShard::save,
               &OptimizerShard::stage, &OptimizerShard::commit>();
}

std::unique_ptr<torch::optim::Optimizer> OptimizerShard::make_optimizer() const {
  std::vector<at::Tensor> twins;
  twins.reserve(weights_.size());
  for (const Weight& weight : weights_) {
    twins.push_back(weight.twin);
  }
  return recipe_.make(std::move(twins));
}

double OptimizerShard::squared_gradient_norm() const {
  double sum = 0;
  for (const Weight& weight : weights_) {
    if (const at::Tensor gradient = gradient_in_context(weight.tensor); gradient.defined()) {
      sum += squared_norm(gradient);
    }
  }
  return sum;
}

void OptimizerShard::step(std::optional<double> learning_rate, double gradient_scale) {
  const c10::NoGradGuard no_graph;
  follow_weights();
  std::vector<const Weight*> changing;
  const auto drop_gradients = c10::make_scope_exit([&] {
    for (const Weight* weight : changing) {
      weight->twin.mutable_grad().reset();
    }
  });
  for (const Weight& weight : weights_) {
    if (const at::Tensor gradient = gradient_in_context(weight.tensor); gradient.defined()) {
      changing.push_back(&weight);
      // Always a copy, because an optimizer may keep or change what it is given.
      weight.twin.mutable_grad() = gradient.mul(gradient_scale);
    }
  }
  if (learning_rate) {
    for (auto& group : optimizer_->param_groups()) {
      group.options().set_lr(*learning_rate);
    }
  }

  const std::scoped_lock lock(weights_mutex);
  // Before, for a backward pass that starts meanwhile, and after, for such a forward pass.
  const auto mark_all = [&] {
    for (const Weight* weight : changing) {
      mark_changed(weight->tensor);
    }
    at::autocast::clear_cache();  // It is the whole process's, and may hold casts of old weights.
  };
  mark_all();
  const auto mark_again = c10::make_scope_exit(mark_all);
  optimizer_->step();
  for (const Weight* weight : changing) {
    if (!weight->twin.is_alias_of(weight->tensor)) {  // The optimizer used set_data.
      weight->tensor.copy_(weight->twin);
    }
  }
}

std::vector<SavedParameter> OptimizerShard::save() const {
  const c10::NoGradGuard no_graph;
  follow_weights();
  const std::scoped_lock lock(weights_mutex);
  std::vector<SavedParameter> saved;
  saved.reserve(listed_.size());
  for (const LocalParameter& parameter : listed_) {
    saved.push_back({parameter.tensor.clone().cpu(), {}});
  }
  recipe_.state.save(*optimizer_, listed_, saved);
  return saved;
}

RRef<OptimizerShard::Staged> OptimizerShard::stage(std::vector<SavedParameter> saved) const {
  follow_weights();
  if (saved.size() != listed_.size()) {
    throw CheckpointError("it has another number of parameters");
  }
  for (size_t i = 0; i < saved.size(); ++i) {
    const std::string found = shape_and_dtype(saved[i].weight);
    if (const std::string wanted = shape_and_dtype(listed_[i].tensor); found != wanted) {
      throw CheckpointError(c10::str("parameter ", listed_[i].index, " is ", found,
                                     " in the checkpoint, and ", wanted, " in the model"));
    }
  }
  auto optimizer = make_optimizer();
  recipe_.state.load(*optimizer, listed_, saved);
  return RRef<Staged>(
      make_local_ref(*scope_agent(), make_value<Staged>(std::move(optimizer), std::move(saved))));
}

void OptimizerShard::commit(const RRef<Staged>& staged) {
  Staged& checkpoint = staged.local_value();
  if (!checkpoint.optimizer || checkpoint.saved.size() != listed_.size()) {
    throw UsageError("this optimizer has not staged that checkpoint");
  }
  const c10::NoGradGuard no_graph;
  follow_weights();
  const std::scoped_lock lock(weights_mutex);
  for (size_t i = 0; i < listed_.size(); ++i) {
    listed_[i].tensor.copy_(checkpoint.saved[i].weight);
  }
  for (const Weight& weight : weights_) {
    mark_changed(weight.tensor);
  }
  at::autocast::clear_cache();
  optimizer_ = std::move(checkpoint.optimizer);
}

void OptimizerShard::follow_weights() const {
  for (const Weight& weight : weights_) {
    weight.twin.set_data(weight.tensor.variable_data());
  }
}

}  // namespace tensorcall::detail
