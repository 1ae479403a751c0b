#pragma once

#include <type_traits>

#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>

namespace tensorcall::detail {

/// libtorch's Adam or AdamW, which steps a large float weight on the CPU with libtorch's fused
/// kernel. The plain step makes several temporaries of the weight's size, and their fresh pages
/// cost more than the arithmetic. A step takes such a weight's gradient away.
template <class Base, class Options, class State>
class FusedAdam final : public Base {
 public:
  using Base::Base;

  at::Tensor step(typename Base::LossClosure closure) override {
    for (auto& group : this->param_groups_) {
      const auto& options = static_cast<const Options&>(group.options());
      for (const at::Tensor& weight : group.params()) {
        // The first step is the base's, which makes the state.
        const auto state = this->state_.find(weight.unsafeGetTensorImpl());
        if (state != this->state_.end() && !options.amsgrad()) {
          step_if_large(weight, options, static_cast<State&>(*state->second));
        }
      }
    }
    return Base::step(closure);
  }

 private:
  static constexpr int64_t kFewestElements = int64_t{1} << 18U;

  static void step_if_large(const at::Tensor& weight, const Options& options, State& state) {
    const auto fits = [](const at::Tensor& tensor) {
      return tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
             tensor.scalar_type() == at::kFloat && tensor.is_contiguous();
    };
    if (weight.numel() < kFewestElements || !fits(weight) || !fits(weight.grad()) ||
        !fits(state.exp_avg()) || !fits(state.exp_avg_sq())) {
      return;
    }
    const at::Tensor steps = at::scalar_tensor(++state.step(), at::kFloat);
    const auto [beta1, beta2] = options.betas();
    const auto fused = [&](const auto&... arguments) {
      std::is_same_v<Base, torch::optim::AdamW> ? at::_fused_adamw_(arguments...)
                                                : at::_fused_adam_(arguments...);
    };
    fused(weight, weight.grad(), state.exp_avg(), state.exp_avg_sq(), at::TensorList(), steps,
          options.lr(), beta1, beta2, options.weight_decay(), options.eps(), /*amsgrad=*/false,
          /*maximize=*/false);
    weight.mutable_grad().reset();
  }
};

}  // namespace tensorcall::detail
