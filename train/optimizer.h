#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/ivalue.h>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/train/checkpoint/checkpoint_error.h>
#include <tensorcall/train/optim/optimizer_types.h>
#include <tensorcall/train/optim/schedules.h>

namespace tensorcall {

/// Parameters with options of their own, such as those that take no weight decay.
class ParameterGroup {
 public:
  template <detail::AnyOptions Options>
  ParameterGroup(std::vector<RRef<at::Tensor>> parameters, const Options& options)
      : parameters_(std::move(parameters)),
        type_(&detail::optimizer_type<Options>()),
        write_options_([options](Writer& out) { detail::write_options(out, options); }) {}

 private:
  friend class DistributedOptimizer;

  std::vector<RRef<at::Tensor>> parameters_;
  const detail::OptimizerType* type_;
  std::function<void(Writer&)> write_options_;
};

/// What a program keeps in a checkpoint beside the training state, such as its place in the data:
/// numbers, text, dense tensors, and lists, tuples and dicts of them.
using CheckpointValues = std::map<std::string, c10::IValue>;

/// An optimizer over parameters that live on any workers. Each owner runs a torch::optim optimizer
/// on its own, and keeps its state. Any thread may call any method, and its steps, saves and
/// loads take turns.
///
/// If owners fail, a method throws the first one's error once all have answered.
class DistributedOptimizer {
 public:
  /// `options` selects the optimizer: torch::optim's SGDOptions, AdamOptions, AdamWOptions,
  /// AdagradOptions or RMSpropOptions, or those of one that the owners have added with
  /// `add_optimizer`. A tensor that gets no gradient, such as a buffer, is only saved and loaded.
  template <detail::AnyOptions Options>
  DistributedOptimizer(const std::vector<RRef<at::Tensor>>& parameters, const Options& options)
      : DistributedOptimizer(std::vector{ParameterGroup(parameters, options)}) {}
  /// The groups share one gradient norm, one schedule and one checkpoint. Their options must be of
  /// one type, and no tensor may be in two of them.
  explicit DistributedOptimizer(const std::vector<ParameterGroup>& groups);
  DistributedOptimizer(DistributedOptimizer&&) noexcept;
  DistributedOptimizer& operator=(DistributedOptimizer&&) noexcept;
  ~DistributedOptimizer();

  /// Updates each parameter that has a gradient in the context. Those gradients, and each tensor's
  /// own `grad()`, stay as they are. Throws a UsageError if the context is not open here, if no
  /// backward pass has run in it, or if the forward pass ran before it was opened.
  void step(autograd::ContextId context);
  void step(const autograd::Context& context) { step(context.id()); }

  /// How many steps have been sent to the owners, counting those of a loaded checkpoint.
  int64_t steps() const;

  /// Replaces the options' learning rate, and any schedule. With several groups this is the
  /// first one's rate, and the others keep the ratio that their options have to its options.
  void set_learning_rate(double rate);
  /// From now on each step's learning rate is `schedule(steps())`. It must not use this optimizer.
  void set_schedule(Schedule schedule);

  /// From now on a step scales its gradients down until their `gradient_norm` is at most this. If
  /// that norm is not finite, the step throws and changes nothing. No value turns clipping off.
  void set_max_gradient_norm(std::optional<double> max_norm);
  /// The 2-norm of all the parameters' gradients in the context, taken as one vector.
  double gradient_norm(autograd::ContextId context) const;

  /// Writes the whole training state and `values` to one file on this worker: the weights, their
  /// modules' buffers, the optimizer's state, the workers' random generators, `steps()` and any
  /// rate from `set_learning_rate`. If that fails, the file holds what it held before.
  void save(const std::filesystem::path& path, const CheckpointValues& values = {}) const;
  /// Returns once each owner has a copy of its state, and writes the file while training goes on. A
  /// later save or load of this optimizer first waits for that to end.
  [[nodiscard]] Future<void> save_async(const std::filesystem::path& path,
                                        const CheckpointValues& values = {}) const;
  /// Restores that state, and returns the values. The parameters must be listed in the same order,
  /// but may have other owners and modules. A file that is cut off, is damaged or does not fit is a
  /// CheckpointError, and changes nothing.
  CheckpointValues load(const std::filesystem::path& path);

 private:
  struct State;

  State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace tensorcall
