// Weights on several workers, beside the same weights in this process, for the optimizer's tests.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include <tensorcall/tensorcall.h>

#include "catch_and_torch.h"
#include "support/support.h"

namespace tensorcall::test {

using Tensors = std::vector<at::Tensor>;
using TensorRefs = std::vector<RRef<at::Tensor>>;

inline bool all_close(const Tensors& a, const Tensors& b) {
  return std::ranges::equal(a, b, [](const at::Tensor& x, const at::Tensor& y) {
    return x.sizes() == y.sizes() && x.allclose(y, 1e-9, 1e-12);
  });
}

inline bool all_equal(const Tensors& a, const Tensors& b) {
  return std::ranges::equal(a, b,
                            [](const at::Tensor& x, const at::Tensor& y) { return x.equal(y); });
}

inline Tensors fetch(const TensorRefs& refs) {
  Tensors tensors;
  for (const RRef<at::Tensor>& ref : refs) {
    tensors.push_back(ref.to_here());
  }
  return tensors;
}

inline Tensors values_of(const TensorRefs& refs) {
  Tensors values = fetch(refs);
  for (at::Tensor& value : values) {
    value = value.detach().clone();
  }
  return values;
}

inline at::Tensor first_weight(int64_t index, int64_t size) {
  return (torch::arange(size, torch::kDouble) + index * size + 1).sin().requires_grad_();
}

/// Three weights in this process.
inline Tensors local_weights() {
  return {first_weight(0, 3), first_weight(1, 3), first_weight(2, 3)};
}

/// Weights of the same values, one on each of these ranks.
inline TensorRefs weights_on(const std::vector<int>& ranks) {
  TensorRefs refs;
  for (const int rank : ranks) {
    refs.push_back(remote<&first_weight>(rank, std::ssize(refs), 3));
  }
  return refs;
}

/// Each gradient depends on all three weights.
inline at::Tensor coupled_loss(const Tensors& w) {
  return (w[0] * w[1] + w[2].tanh() - 0.3).square().sum() + (w[0] * w[2]).sum();
}

inline void take_steps(DistributedOptimizer& optimizer, const TensorRefs& weights, int steps) {
  for (int step = 0; step < steps; ++step) {
    const autograd::Context context;
    context.backward({coupled_loss(fetch(weights))});
    optimizer.step(context);
  }
}

/// `prepare` runs between each backward pass and its step.
inline void take_steps(torch::optim::Optimizer& optimizer, const Tensors& weights, int steps,
                       const std::function<void(int)>& prepare = nullptr) {
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    coupled_loss(weights).backward();
    if (prepare) {
      prepare(step);
    }
    optimizer.step();
  }
}

/// Options in libtorch's style, which travel by their `serialize`.
struct SignOptions : torch::optim::OptimizerCloneableOptions<SignOptions> {
  explicit SignOptions(double given) : rate(given) {}

  void serialize(torch::serialize::OutputArchive& out) const override { out.write("rate", rate); }
  void serialize(torch::serialize::InputArchive& in) override {
    c10::IValue value;
    in.read("rate", value);
    rate = value.toDouble();
  }

  double rate;
};

/// Moves against the gradient's sign, by less at each step.
class SignDescent : public torch::optim::Optimizer {
 public:
  SignDescent(Tensors weights, const SignOptions& options)
      : Optimizer(std::move(weights), std::make_unique<SignOptions>(options)),
        rate_(options.rate) {}

  at::Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_graph;
    ++steps_;
    for (at::Tensor& weight : param_groups_.front().params()) {
      weight.set_data(weight - weight.grad().sign_() * rate_ / steps_);
    }
    return {};
  }

  void save(torch::serialize::OutputArchive& out) const override { out.write("steps", steps_); }
  void load(torch::serialize::InputArchive& in) override {
    c10::IValue value;
    in.read("steps", value);
    steps_ = value.toInt();
  }

 private:
  double rate_;
  int64_t steps_ = 0;
};

inline void serve_weights(Setup& worker) {
  worker.registry.add<&first_weight>().add_optimizer<SignDescent>();
}

/// Calls `check(std::type_identity<Optimizer>, options)` for each optimizer, with no option at its
/// default.
template <class Check>
void for_each_optimizer(Check check) {
  namespace optim = torch::optim;
  const auto run = [&]<class O>(const char* name, std::type_identity<O> type, const auto& options) {
    INFO(name);
    check(type, options);
  };
  run("SGD", std::type_identity<optim::SGD>(),
      optim::SGDOptions(0.02).momentum(0.8).dampening(0.1).weight_decay(0.01));
  run("Nesterov", std::type_identity<optim::SGD>(),
      optim::SGDOptions(0.02).momentum(0.8).nesterov(true));
  run("Adam", std::type_identity<optim::Adam>(),
      optim::AdamOptions(0.05).betas({0.7, 0.5}).eps(1e-3).weight_decay(0.01).amsgrad(true));
  run("AdamW", std::type_identity<optim::AdamW>(),
      optim::AdamWOptions(0.05).betas({0.7, 0.5}).eps(1e-3).weight_decay(0.1).amsgrad(true));
  run("Adagrad", std::type_identity<optim::Adagrad>(),
      optim::AdagradOptions(0.1).lr_decay(0.1).weight_decay(0.01).initial_accumulator_value(1).eps(
          1e-3));
  run("RMSprop", std::type_identity<optim::RMSprop>(),
      optim::RMSpropOptions(0.02).alpha(0.9).eps(1e-3).weight_decay(0.1).momentum(0.5).centered(
          true));
  run("a user's own", std::type_identity<SignDescent>(), SignOptions(0.1));
}

}  // namespace tensorcall::test
