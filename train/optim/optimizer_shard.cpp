#include <mutex>
#include <unordered_map>

#include <ATen/autocast_mode.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/variable.h>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/train/optim/optimizer_shard.h>
#include <tensorcall/wire/tensor_codec.h>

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

at::Tensor make_twin(const at::Tensor& weight) {
  at::Tensor twin = weight.variable_data();
  twin.set_requires_grad(weight.requires_grad());
  return twin;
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

void with_weights_locked(const std::vector<RefHandlePtr>& refs, c10::function_ref<void()> use) {
  with_local_turns(refs, [&] {
    const std::scoped_lock lock(weights_mutex);
    use();
  });
}

void mark_changed(const at::Tensor& weight) {
  if (!weight.is_inference()) {
    weight.unsafeGetTensorImpl()->bump_version();
  }
}

OptimizerShard::OptimizerShard(std::vector<GroupRecipe> groups) {
  groups_.reserve(groups.size());  // The weights point into it.
  std::unordered_map<const c10::TensorImpl*, size_t> places;
  for (auto& [parameters, recipe] : groups) {
    Group& group = groups_.emplace_back(Group{std::move(recipe)});
    for (const auto& [index, ref] : parameters) {
      const at::Tensor tensor = ref.local_value();
      check_trainable(tensor, index);
      const auto [place, is_new] = places.emplace(tensor.unsafeGetTensorImpl(), weights_.size());
      if (is_new) {
        weights_.push_back({tensor, make_twin(tensor), &group});
        group.twins.push_back(weights_.back().twin);
      } else if (weights_[place->second].group != &group) {
        throw UsageError("parameter " + std::to_string(index) + " is also in an earlier group");
      }
      if (tensor.name() == kUnrecordedCopy) {
        // It is a weight in its own right, so its gradient is no sign of a mistake.
        torch::autograd::impl::set_name(tensor, "");
      }
      group.listed.push_back({index, weights_[place->second].twin});
      listed_weights_.push_back(tensor);
      refs_.push_back(ref.target().handle);
    }
    if (!group.twins.empty()) {
      group.optimizer = group.recipe.make(group.twins);
    }
  }
}

void OptimizerShard::add_to(Registry& registry) {
  registry
      .add<&OptimizerShard::survey, &OptimizerShard::squared_gradient_norm, &OptimizerShard::step,
           &OptimizerShard::shapes, &OptimizerShard::state, &OptimizerShard::load_state>();
}

std::vector<std::vector<int64_t>> OptimizerShard::shapes() const {
  std::vector<std::vector<int64_t>> all;
  all.reserve(listed_weights_.size());
  for (const at::Tensor& weight : listed_weights_) {
    all.push_back(weight.sizes().vec());
  }
  return all;
}

std::vector<std::map<std::string, at::Tensor>> OptimizerShard::state() const {
  const Group& group = groups_.at(0);
  auto entries = group.recipe.state.save(*group.optimizer, group.listed).entries;
  for (auto& entry : entries) {
    for (auto& [name, tensor] : entry) {
      tensor = tensor.cpu();
    }
  }
  return entries;
}

void OptimizerShard::load_state(std::vector<std::map<std::string, at::Tensor>> entries) {
  Group& group = groups_.at(0);
  if (entries.size() != group.listed.size()) {
    throw UsageError("the optimizer's state is for another number of parameters");
  }
  follow_weights();
  OptimizerPtr loaded = group.recipe.make(group.twins);
  group.recipe.state.load(*loaded, group.listed, {std::move(entries)});
  group.optimizer = std::move(loaded);
}

GradientSurvey OptimizerShard::survey() const {
  gather_tied_gradients(listed_weights_);
  GradientSurvey survey{.traces = backward_traces(autograd::current_context().value_or(0))};
  for (const Weight& weight : weights_) {
    survey.is_trainable |= weight.tensor.requires_grad();
    survey.has_gradient = survey.has_gradient || gradient_in_context(weight.tensor).defined();
  }
  return survey;
}

double OptimizerShard::squared_gradient_norm() const {
  gather_tied_gradients(listed_weights_);
  double sum = 0;
  for (const Weight& weight : weights_) {
    if (const at::Tensor gradient = gradient_in_context(weight.tensor); gradient.defined()) {
      sum += squared_norm(gradient);
    }
  }
  return sum;
}

GradientSurvey OptimizerShard::step(const std::vector<double>& rates, double gradient_scale) {
  const GradientSurvey found = survey();
  for (size_t i = 0; i < rates.size(); ++i) {
    if (const OptimizerPtr& optimizer = groups_.at(i).optimizer) {
      for (auto& group : optimizer->param_groups()) {
        group.options().set_lr(rates[i]);
      }
    }
  }
  std::vector<at::Tensor> changed = listed_weights_;
  std::erase_if(changed, [](const at::Tensor& w) { return !gradient_in_context(w).defined(); });
  try {
    with_weights_locked(refs_, [&] { apply_gradients(gradient_scale); });
  } catch (...) {
    refresh_copies(changed);  // An optimizer that throws may have changed some of them.
    throw;
  }
  refresh_copies(changed);
  return found;
}

void OptimizerShard::apply_gradients(double scale) {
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
      weight.twin.mutable_grad() = gradient.mul(scale);
    }
  }
  // Before, for a backward pass that starts meanwhile, and after, for such a forward pass.
  const auto mark_all = [&] {
    for (const Weight* weight : changing) {
      mark_changed(weight->tensor);
    }
    at::autocast::clear_cache();  // It is the whole process's, and may hold casts of old weights.
  };
  mark_all();
  const auto mark_again = c10::make_scope_exit(mark_all);
  for (const Group& group : groups_) {
    if (group.optimizer) {
      group.optimizer->step();
    }
  }
  for (const Weight* weight : changing) {
    if (!weight->twin.is_alias_of(weight->tensor)) {  // The optimizer used set_data.
      weight->tensor.copy_(weight->twin);
    }
  }
}

void OptimizerShard::follow_weights() const {
  for (const Weight& weight : weights_) {
    weight.twin.set_data(weight.tensor.variable_data());
  }
}

}  // namespace tensorcall::detail
