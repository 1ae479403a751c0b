#include "rl_cartpole/policy.h"

#include <string>
#include <vector>

#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/serialize.h>

#include <tensorcall/train/files/output_file.h>

#include "rl_cartpole/environment.h"

namespace cartpole {
namespace {

class LocalPolicy final : public Policy {
 public:
  explicit LocalPolicy(c10::Device device) : Policy(device) {
    hidden_->to(device);
    output_->to(device);
  }

  void minimize(const std::function<at::Tensor()>& loss) override {
    optimizer_.zero_grad();
    loss().backward();
    optimizer_.step();
  }

 private:
  at::Tensor forward(const at::Tensor& inputs) override {
    if (inputs.dim() == 1) {  // For one state, Linear's reshaping would cost more than its sums.
      const at::Tensor hidden = at::addmv(hidden_->bias, hidden_->weight, inputs).relu_();
      return at::addmv(output_->bias, output_->weight, hidden);
    }
    return output_(hidden_(inputs).relu());
  }

  std::vector<at::Tensor> weights() override {
    return {hidden_->weight, hidden_->bias, output_->weight, output_->bias};
  }

  torch::nn::Linear hidden_{4, kHiddenUnits};
  torch::nn::Linear output_{kHiddenUnits, 2};
  torch::optim::Adam optimizer_{weights(), kLearningRate};
};

}  // namespace

// Brings every input to about [-1, 1]. The angle matters most, and unscaled it is the smallest.
Policy::Policy(c10::Device device)
    : input_scale_(
          torch::tensor({1 / Environment::kMaxPosition, 1.0, 1 / Environment::kMaxAngle, 1.0},
                        torch::kFloat)
              .to(device)) {}

at::Tensor Policy::logits(const at::Tensor& states) {
  if (input_scale_.is_cpu()) {  // A step takes microseconds, so it is spared the two moves.
    return forward(states * input_scale_);
  }
  return forward(states.to(input_scale_.device()) * input_scale_).cpu();
}

void Policy::save(const std::filesystem::path& path) {
  const auto named = [](const std::string& name, const at::Tensor& weight) {
    return c10::ivalue::Tuple::create(name, weight.detach().cpu());
  };
  const std::vector<at::Tensor> all = weights();
  // Pairs, because Python's torch.load refuses a dict from libtorch unless it may run code.
  // With the scale folded into the first layer, the file alone is the policy.
  const auto pairs = c10::ivalue::Tuple::create(
      named("hidden.weight", all.at(0) * input_scale_), named("hidden.bias", all.at(1)),
      named("output.weight", all.at(2)), named("output.bias", all.at(3)));
  const std::vector<char> bytes = torch::pickle_save(pairs);
  tensorcall::write_atomically(path, {bytes.data(), bytes.size()});
}

std::unique_ptr<Policy> make_local_policy(c10::Device device) {
  return std::make_unique<LocalPolicy>(device);
}

}  // namespace cartpole
