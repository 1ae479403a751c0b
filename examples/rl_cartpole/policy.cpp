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

constexpr int kHiddenUnits = 128;
constexpr double kLearningRate = 3e-3;

class LocalPolicy final : public Policy {
 public:
  at::Tensor logits(const at::Tensor& states) override {
    return output_(hidden_(states * input_scale_).relu());
  }

  void minimize(const std::function<at::Tensor()>& loss) override {
    optimizer_.zero_grad();
    loss().backward();
    optimizer_.step();
  }

  void save(const std::filesystem::path& path) override {
    const auto named = [](const std::string& name, const at::Tensor& weight) {
      return c10::ivalue::Tuple::create(name, weight.detach());
    };
    // Pairs, because Python's torch.load refuses a dict from libtorch unless it may run code.
    // With the scale folded into the first layer, the file alone is the policy.
    const auto weights = c10::ivalue::Tuple::create(
        named("hidden.weight", hidden_->weight * input_scale_), named("hidden.bias", hidden_->bias),
        named("output.weight", output_->weight), named("output.bias", output_->bias));
    const std::vector<char> bytes = torch::pickle_save(weights);
    examples::write_atomically(path, {bytes.data(), bytes.size()});
  }

 private:
  // Brings every input to about [-1, 1]. The angle matters most, and unscaled it is the smallest.
  at::Tensor input_scale_ = torch::tensor(
      {1 / Environment::kMaxPosition, 1.0, 1 / Environment::kMaxAngle, 1.0}, torch::kFloat);
  torch::nn::Linear hidden_{4, kHiddenUnits};
  torch::nn::Linear output_{kHiddenUnits, 2};
  torch::optim::Adam optimizer_{
      std::vector{hidden_->weight, hidden_->bias, output_->weight, output_->bias}, kLearningRate};
};

}  // namespace

std::unique_ptr<Policy> make_local_policy() {
  return std::make_unique<LocalPolicy>();
}

}  // namespace cartpole
