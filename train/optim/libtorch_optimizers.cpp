#include <stdexcept>
#include <tuple>

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <tensorcall/train/optim/fused_adam.h>
#include <tensorcall/train/optim/libtorch_optimizers.h>
#include <tensorcall/train/optim/optimizer_shard.h>
#include <tensorcall/train/optim/optimizer_types.h>

namespace tensorcall::detail {
namespace {

namespace optim = torch::optim;

// What libtorch's optimizers are made of. `option_fields` is what travels. `visit_state` gives each
// entry of a parameter's state: its name in a checkpoint, and whether these options use it.

auto option_fields(optim::SGDOptions& o) {
  return std::tie(o.lr(), o.momentum(), o.dampening(), o.weight_decay(), o.nesterov());
}

void visit_state(const optim::SGDOptions& o, optim::SGDParamState& s, auto visit) {
  visit("momentum_buffer", s.momentum_buffer(), o.momentum() != 0);
}

auto option_fields(OneOf<optim::AdamOptions, optim::AdamWOptions> auto& o) {
  return std::tie(o.lr(), o.betas(), o.eps(), o.weight_decay(), o.amsgrad());
}

void visit_state(const OneOf<optim::AdamOptions, optim::AdamWOptions> auto& o, auto& s,
                 auto visit) {
  visit("step", s.step(), true);
  visit("exp_avg", s.exp_avg(), true);
  visit("exp_avg_sq", s.exp_avg_sq(), true);
  visit("max_exp_avg_sq", s.max_exp_avg_sq(), o.amsgrad());
}

auto option_fields(optim::AdagradOptions& o) {
  return std::tie(o.lr(), o.lr_decay(), o.weight_decay(), o.initial_accumulator_value(), o.eps());
}

void visit_state(const optim::AdagradOptions& /*o*/, optim::AdagradParamState& s, auto visit) {
  visit("step", s.step(), true);
  visit("sum", s.sum(), true);
}

auto option_fields(optim::RMSpropOptions& o) {
  return std::tie(o.lr(), o.alpha(), o.eps(), o.weight_decay(), o.momentum(), o.centered());
}

void visit_state(const optim::RMSpropOptions& o, optim::RMSpropParamState& s, auto visit) {
  visit("step", s.step(), true);
  visit("square_avg", s.square_avg(), true);
  visit("momentum_buffer", s.momentum_buffer(), o.momentum() > 0);
  visit("grad_avg", s.grad_avg(), o.centered());
}

at::Tensor saved_entry(int64_t count) {
  return at::scalar_tensor(count, at::kLong);
}

at::Tensor saved_entry(const at::Tensor& value) {
  return value;
}

bool restore_entry(int64_t& count, const at::Tensor& saved, const at::Tensor& /*parameter*/) {
  const bool fits = saved.dim() == 0 && saved.scalar_type() == at::kLong;
  count = fits ? saved.item<int64_t>() : 0;
  return fits;
}

bool restore_entry(at::Tensor& value, const at::Tensor& saved, const at::Tensor& parameter) {
  value = saved.to(parameter.device());
  return saved.sizes() == parameter.sizes() && saved.dtype() == parameter.dtype();
}

template <class Options, class State>
OptimizerState save_entries(const optim::Optimizer& optimizer,
                            const std::vector<LocalParameter>& parameters) {
  OptimizerState saved;
  saved.entries.resize(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto state = optimizer.state().find(parameters[i].tensor.unsafeGetTensorImpl());
    if (state != optimizer.state().end()) {
      visit_state(static_cast<const Options&>(optimizer.defaults()),
                  static_cast<State&>(*state->second),
                  [&](const char* name, const auto& value, bool used) {
                    if (used) {
                      saved.entries[i][name] = saved_entry(value);
                    }
                  });
    }
  }
  return saved;
}

template <class Options, class State>
void load_entries(optim::Optimizer& optimizer, const std::vector<LocalParameter>& parameters,
                  const OptimizerState& saved) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto& entries = saved.entries[i];
    if (entries.empty()) {
      continue;  // It had never been given a gradient.
    }
    const std::string subject = "the state of parameter " + std::to_string(parameters[i].index);
    auto state = std::make_unique<State>();
    visit_state(
        static_cast<const Options&>(optimizer.defaults()), *state,
        [&](const char* name, auto& value, bool used) {
          if (used != entries.contains(name)) {
            throw std::runtime_error(subject + (used ? " lacks " : " has ") + name +
                                     ", so it was saved with other options");
          }
          if (used && !restore_entry(value, entries.at(name), parameters[i].tensor)) {
            throw std::runtime_error(subject + " has " + name + " of another shape or dtype");
          }
        });
    optimizer.state()[parameters[i].tensor.unsafeGetTensorImpl()] = std::move(state);
  }
}

/// Adds the function by which a driver in Python makes a shard. It takes the parameters and the
/// options' fields.
void add_shard_for_python(Registry& registry, const std::string& options, const std::string& fields,
                          OptimizerRecipe (*read_recipe)(Reader&)) {
  using Parameters = std::vector<RRef<at::Tensor>>;
  const FunctionInfo function(
      "shard for " + options,
      format_signature({wire_name<Parameters>(), fields}, wire_name<RRef<OptimizerShard>>()));
  registry.insert(function, Handler::Kind::Function, nullptr, [read_recipe](void*, Reader& in) {
    std::vector<NumberedParameter> parameters;
    for (RRef<at::Tensor>& parameter : in.read<Parameters>()) {
      parameters.push_back({std::ssize(parameters), std::move(parameter)});
    }
    std::vector<OptimizerShard::GroupRecipe> groups{{std::move(parameters), read_recipe(in)}};
    in.finish();
    return Outcome{make_value<RRef<OptimizerShard>>(
        make_local_ref(*scope_agent(), make_value<OptimizerShard>(std::move(groups))))};
  });
}

template <class... Fields>
std::string name_of_fields(const std::tuple<Fields&...>& /*fields*/) {
  return wire_name<std::tuple<Fields...>>();
}

template <class O, class Options, class State>
void add_libtorch_optimizer(Registry& registry) {
  const auto read_recipe = [](Reader& in) {
    auto options = blank_options<Options>();
    std::apply([&]<class... Ts>(Ts&... fields) { ((fields = in.read<Ts>()), ...); },
               option_fields(options));
    return recipe_for<O>(options, {&save_entries<Options, State>, &load_entries<Options, State>});
  };
  add_optimizer_type(registry, optimizer_type<Options>(), read_recipe);
  auto blank = blank_options<Options>();
  add_shard_for_python(registry, cpp_name<Options>(), name_of_fields(option_fields(blank)),
                       read_recipe);
}

template <class O, class Options, class State>
void add_adam(Registry& registry) {
  add_libtorch_optimizer<FusedAdam<O, Options, State>, Options, State>(registry);
}

}  // namespace

template <class Options>
void write_libtorch_options(Writer& out, Options options) {
  std::apply([&](const auto&... fields) { (out.write(fields), ...); }, option_fields(options));
}

template void write_libtorch_options(Writer&, optim::AdagradOptions);
template void write_libtorch_options(Writer&, optim::AdamOptions);
template void write_libtorch_options(Writer&, optim::AdamWOptions);
template void write_libtorch_options(Writer&, optim::RMSpropOptions);
template void write_libtorch_options(Writer&, optim::SGDOptions);

void add_libtorch_optimizers(Registry& registry) {
  add_libtorch_optimizer<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>(registry);
  add_adam<optim::Adam, optim::AdamOptions, optim::AdamParamState>(registry);
  add_adam<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>(registry);
  add_libtorch_optimizer<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>(registry);
  add_libtorch_optimizer<optim::SGD, optim::SGDOptions, optim::SGDParamState>(registry);
}

}  // namespace tensorcall::detail
