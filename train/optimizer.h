#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include <c10/util/FunctionRef.h>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/train/optim/optimizer_types.h>
#include <tensorcall/train/optim/schedules.h>

namespace tensorcall {

/// An optimizer over parameters that live on any workers. Each owner runs a torch::optim optimizer
/// on its own, and keeps its state. Any thread may call any method.
///
/// If owners fail, a method throws the first one's error once all have answered.
class DistributedOptimizer {
 public:
  /// `options` selects the optimizer: torch::optim's SGDOptions, AdamOptions, AdamWOptions,
  /// AdagradOptions or RMSpropOptions, or those of one that the owners have added with
  /// `add_optimizer`. A tensor that gets no gradient, such as a buffer, is only saved and loaded.
  template <detail::AnyOptions Options>
  DistributedOptimizer(const std::vector<RRef<at::Tensor>>& parameters, const Options& options)
      : DistributedOptimizer(parameters, detail::optimizer_type<Options>(),
                             [&](Writer& out) { detail::write_options(out, options); }) {}
  DistributedOptimizer(DistributedOptimizer&&) noexcept;
  DistributedOptimizer& operator=(DistributedOptimizer&&) noexcept;
  ~DistributedOptimizer();

  /// Updates each parameter that has a gradient in the context. Those gradients, and each tensor's
  /// own `grad()`, stay as they are. Throws a UsageError if the context is not open here.
  void step(autograd::ContextId context);
  void step(const autograd::Context& context) { step(context.id()); }

  /// How many steps have been sent to the owners, counting those of a loaded checkpoint.
  int64_t steps() const;

  /// Replaces the options' learning rate, and any schedule.
  void set_learning_rate(double rate);
  /// From now on each step's learning rate is `schedule(steps())`. It must not use this optimizer.
  void set_schedule(Schedule schedule);

  /// From now on a step scales its gradients down until their `gradient_norm` is at most this. If
  /// that norm is not finite, the step throws and changes nothing. No value turns clipping off.
  void set_max_gradient_norm(std::optional<double> max_norm);
  /// The 2-norm of all the parameters' gradients in the context, taken as one vector.
  double gradient_norm(autograd::ContextId context) const;

  /// Writes the weights, the optimizer's state, `steps()` and any rate from `set_learning_rate` to
  /// one file on this worker. If that fails, the file holds what it held before.
  void save(const std::filesystem::path& path) const;
  /// Restores them. The parameters must be listed as they were, but may have other owners. A file
  /// that is cut off, is damaged or does not fit is a CheckpointError, and changes nothing.
  void load(const std::filesystem::path& path);

 private:
  struct State;

  DistributedOptimizer(const std::vector<RRef<at::Tensor>>& parameters,
                       const detail::OptimizerType& type,
                       c10::function_ref<void(Writer&)> write_options);
  State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace tensorcall
