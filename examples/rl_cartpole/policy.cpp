#include "rl_cartpole/policy.h"

#include <string>
#include <vector>

#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/serialize.h>

#include "common/output_file.h"
#include "rl_cartpole/environment.h"

namespace cartpole {
namespace {

class LocalPolicy final : public Policy {
 public:
  at::Tensor logits(const at::Tensor& states) override {
    if (states.dim() == 1) {  // For one state, Linear's reshaping would cost more than its sums.
      const at::Tensor hidden = at::addmv(hidden_->bias, hidden_->weight, scaled(states)).relu_();
      return at::addmv(output_->bias, output_->weight, hidden);
    }
    return output_(hidden_(scaled(states)).relu());
  }

  void minimize(const std::function<at::Tensor()>& loss) override {
    optimizer_.zero_grad();
    loss().backward();
    optimizer_.step();
  }

 private:
  std::vector<at::Tensor> weights() override {
    return {hidden_->weight, hidden_->bias, output_->weight, output_->bias};
  }

  torch::nn::Linear hidden_{4, kHiddenUnits};
  torch::nn::Linear output_{kHiddenUnits, 2};
  torch::optim::Adam optimizer_{weights(), kLearningRate};
};

}  // namespace

// Brings every input to about [-1, 1]. The angle matters most, and unscaled it is the smallest.
Policy::Policy()
    : input_scale_(torch::tensor(
          {1 / Environment::kMaxPosition, 1.0, 1 / Environment::kMaxAngle, 1.0}, torch::kFloat)) {}

at::Tensor Policy::scaled(const at::Tensor& states) const {
  return states * input_scale_;
}

void Policy::save(const std::filesystem::path& path) {
  const auto named = [](const std::string& name, const at::Tensor& weight) {
    return c10::ivalue::Tuple::create(name, weight.detach());
  };
  const std::vector<at::Tensor> all = weights();
  // Pairs, because Python's torch.load refuses a dict from libtorch unless it may run code.
  // With the scale folded into the first layer, the file alone is the policy.
  const auto pairs = c10::ivalue::Tuple::create(
      named("hidden.weight", all.at(0) * input_scale_), named("hidden.bias", all.at(1)),
      named("output.weight", all.at(2)), named("output.bias", all.at(3)));
  const std::vector<char> bytes = torch::pickle_save(pairs);
  examples::write_atomically(path, {bytes.data(), bytes.size()});
}

std::unique_ptr<Policy> make_local_policy() {
  return std::make_unique<LocalPolicy>();
}

}  // namespace cartpole
