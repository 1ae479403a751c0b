// One rank of the data-parallel benchmark, started by run.py. torch_data_parallel.py does the same
// work with PyTorch's DistributedDataParallel.
//
// All ranks train each model. Rank 0 prints a line of JSON with its steps' times.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <vector>

#include <torch/torch.h>

#include <tensorcall/rpc/process_group.h>
#include <tensorcall/train/data_parallel.h>

#include "harness.h"

namespace rpc = tensorcall;

namespace bench::data_parallel {

using Group = c10::intrusive_ptr<c10d::Backend>;

constexpr std::int64_t kBatchSize = 32;
constexpr std::int64_t kClasses = 10;

struct Task {
  torch::nn::Sequential model;
  at::Tensor inputs;
};

Task perceptron(std::int64_t width, std::int64_t layers) {
  torch::nn::Sequential model;
  for (std::int64_t layer = 1; layer < layers; ++layer) {
    model->push_back(torch::nn::Linear(width, width));
    model->push_back(torch::nn::Tanh());
  }
  model->push_back(torch::nn::Linear(width, kClasses));
  return {model, at::randn({kBatchSize, width})};
}

Task convolutional(std::int64_t channels) {
  torch::nn::Sequential model;
  for (int layer = 0; layer < 4; ++layer) {
    model->push_back(torch::nn::Conv2d(layer == 0 ? 3 : channels, channels, 3));
    model->push_back(torch::nn::BatchNorm2d(channels));
    model->push_back(torch::nn::ReLU());
  }
  model->push_back(torch::nn::Flatten());
  model->push_back(torch::nn::Linear(channels * 8 * 8, kClasses));
  return {model, at::randn({kBatchSize, 3, 16, 16})};
}

/// What a program without DistributedDataParallel does after backward.
void average_gradients(const std::vector<at::Tensor>& parameters, const Group& group) {
  std::vector<c10::intrusive_ptr<c10d::Work>> sums;
  for (const at::Tensor& parameter : parameters) {
    std::vector gradient{parameter.grad().div_(group->getSize())};
    sums.push_back(group->allreduce(gradient));
  }
  for (const auto& sum : sums) {
    sum->wait();
  }
}

at::Tensor from_rank_0(const at::Tensor& tensor, const Group& group) {
  std::vector copy{tensor.detach().clone()};
  group->broadcast(copy)->wait();
  return copy[0];
}

Samples time_steps(Task task, const Group& group, bool plain, Budget budget) {
  const std::vector<at::Tensor> parameters = task.model->parameters();
  std::optional<rpc::DistributedDataParallel<torch::nn::Sequential>> replica;
  if (plain) {
    for (const at::Tensor& parameter : parameters) {
      parameter.detach().copy_(from_rank_0(parameter, group));
    }
  } else {
    replica.emplace(task.model, group);
  }
  torch::optim::SGD optimizer(parameters, 0.001);
  const at::Tensor labels = at::randint(kClasses, {kBatchSize}, at::kLong);

  const auto run = [&](std::int64_t steps) {
    Samples samples(steps);
    for (double& sample : samples) {
      const auto start = Clock::now();
      optimizer.zero_grad();
      const at::Tensor scores =
          replica ? replica->forward(task.inputs) : task.model->forward(task.inputs);
      at::cross_entropy_loss(scores, labels).backward();
      if (!replica) {
        average_gradients(parameters, group);
      }
      optimizer.step();
      sample = Seconds(Clock::now() - start).count();
    }
    return samples;
  };
  // All ranks must take the same number of steps, so rank 0 works it out from the warm-up.
  const at::Tensor fitting = at::full({1}, budget.seconds / std::ranges::min(run(5)));
  Samples samples = run(std::max(static_cast<std::int64_t>(budget.min_samples),
                                 from_rank_0(fitting, group).item().toLong()));
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.equal(from_rank_0(parameter, group))) {
      throw std::runtime_error("the replicas have drifted apart");
    }
  }
  return samples;
}

void run(const Job& job) {
  at::set_num_threads(1);
  const Group group = rpc::init_process_group({.init_method = job.init_method});
  at::manual_seed(group->getRank());
  const auto kind_of = [&](Task (*make)(std::int64_t)) {
    return [&, make](std::int64_t size, Budget budget) {
      return time_steps(make(size), group, job.variant == "plain", budget);
    };
  };
  const Kinds kinds{{"wide", kind_of([](std::int64_t width) { return perceptron(width, 4); })},
                    {"deep", kind_of([](std::int64_t layers) { return perceptron(128, layers); })},
                    {"convolutional", kind_of(convolutional)}};
  if (group->getRank() == 0) {
    job.run(kinds);
    return;
  }
  for (const auto& [kind, size] : job.tasks) {
    kinds.at(kind)(size, job.budget);
  }
}

}  // namespace bench::data_parallel

int main(int argc, char** argv) {
  return bench::run_program(argc, argv, bench::data_parallel::run);
}
