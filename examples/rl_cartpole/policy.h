#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

namespace cartpole {

/// A 4-128-2 network with its optimizer. Its users do not know where its layers live.
class Policy {
 public:
  virtual ~Policy() = default;

  /// Maps states of shape [..., 4] to the two actions' logits, of shape [..., 2].
  /// Both are on the CPU, whatever the policy's device.
  at::Tensor logits(const at::Tensor& states);

  /// Takes one optimizer step down the gradient of `loss`, which calls `logits`.
  virtual void minimize(const std::function<at::Tensor()>& loss) = 0;

  /// Writes the weights in the format of torch.save. docs/examples.md shows how to load it.
  void save(const std::filesystem::path& path);

 protected:
  static constexpr int kHiddenUnits = 128;
  static constexpr double kLearningRate = 3e-3;

  explicit Policy(c10::Device device);

 private:
  /// The two layers, from scaled states to logits. Both are on the policy's device.
  virtual at::Tensor forward(const at::Tensor& inputs) = 0;

  /// The hidden layer's weight and bias, then the output layer's.
  virtual std::vector<at::Tensor> weights() = 0;

  at::Tensor input_scale_;
};

/// A policy that lives in this process, with weights drawn from libtorch's generator.
std::unique_ptr<Policy> make_local_policy(c10::Device device = c10::kCPU);

}  // namespace cartpole
