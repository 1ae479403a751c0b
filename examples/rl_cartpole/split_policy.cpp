// The policy of --split-policy. Compare it with policy.cpp: the layers become remote modules, and
// the backward pass and the optimizer their distributed forms.

#include "rl_cartpole/split_policy.h"

#include <cstdint>
#include <vector>

#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <tensorcall/train/optimizer.h>
#include <tensorcall/train/remote_module.h>

namespace cartpole {
namespace {

namespace rpc = tensorcall;

class SplitPolicy final : public Policy {
 public:
  SplitPolicy(int hidden_rank, int output_rank, const examples::Devices& devices)
      : Policy(devices.of(0)),
        hidden_({hidden_rank, devices.of(hidden_rank)}, 4, kHiddenUnits),
        output_({output_rank, devices.of(output_rank)}, kHiddenUnits, 2) {}

  void minimize(const std::function<at::Tensor()>& loss) override {
    const rpc::autograd::Context context;  // Records the calls that `loss` makes.
    context.backward({loss()});
    optimizer_.step(context);
  }

 private:
  at::Tensor forward(const at::Tensor& inputs) override { return output_(hidden_(inputs).relu()); }

  [[nodiscard]] std::vector<rpc::RRef<at::Tensor>> parameters() const {
    std::vector<rpc::RRef<at::Tensor>> all = hidden_.parameters();
    for (const rpc::RRef<at::Tensor>& parameter : output_.parameters()) {
      all.push_back(parameter);
    }
    return all;
  }

  std::vector<at::Tensor> weights() override {
    std::vector<at::Tensor> all;
    for (const rpc::RRef<at::Tensor>& parameter : parameters()) {
      all.push_back(parameter.to_here());
    }
    return all;
  }

  rpc::RemoteModule<torch::nn::Linear> hidden_;
  rpc::RemoteModule<torch::nn::Linear> output_;
  rpc::DistributedOptimizer optimizer_{parameters(), torch::optim::AdamOptions(kLearningRate)};
};

}  // namespace

void add_policy_layers(rpc::Registry& registry) {
  registry.add_module<torch::nn::Linear, std::int64_t, std::int64_t>();
}

std::unique_ptr<Policy> make_split_policy(int hidden_rank, int output_rank,
                                          const examples::Devices& devices) {
  return std::make_unique<SplitPolicy>(hidden_rank, output_rank, devices);
}

}  // namespace cartpole
