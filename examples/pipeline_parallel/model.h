// A residual convolutional network, cut into stages that live on different workers.
#pragma once

#include <cstdint>
#include <vector>

#include <torch/torch.h>

#include <tensorcall/tensorcall.h>

#include "common/devices.h"
#include "pipeline_parallel/shapes.h"

namespace resnet {

namespace nn = torch::nn;
namespace rpc = tensorcall;

inline constexpr int kBlocks = 4;
inline constexpr std::int64_t kChannels = 16;

inline nn::Conv2d convolution(std::int64_t inputs, std::int64_t stride = 1) {
  return nn::Conv2d(nn::Conv2dOptions(inputs, kChannels, 3).stride(stride).padding(1).bias(false));
}

/// It normalises each picture by itself. Batch normalisation would make the result depend on the
/// size of the micro-batches.
inline nn::GroupNorm normalisation() {
  return nn::GroupNorm(4, kChannels);
}

class ResidualBlock : public nn::Module {
 public:
  at::Tensor forward(const at::Tensor& x) { return (x + branch_->forward(x)).relu(); }

 private:
  nn::Sequential branch_ =
      register_module("branch", nn::Sequential(convolution(kChannels), normalisation(), nn::ReLU(),
                                               convolution(kChannels), normalisation()));
};

/// The blocks from `first` up to `end`. The first stage also takes the pictures, and the last one
/// scores the shapes, so `Stage(0, kBlocks)` is the whole network.
class Stage : public nn::Module {
 public:
  Stage(int first, int end) {
    if (first == 0) {
      layers_->extend(*nn::Sequential(convolution(1, /*stride=*/2), normalisation(), nn::ReLU()));
    }
    for (int block = first; block < end; ++block) {
      layers_->push_back(ResidualBlock());
    }
    if (end == kBlocks) {
      layers_->extend(
          *nn::Sequential(nn::AdaptiveAvgPool2d(1), nn::Flatten(), nn::Linear(kChannels, kShapes)));
    }
  }

  at::Tensor forward(const at::Tensor& x) { return layers_->forward(x); }

 private:
  nn::Sequential layers_ = register_module("layers", nn::Sequential());
};

/// Shares the blocks out over the ranks from 1 to `stages`, each on its device.
inline rpc::Pipeline make_pipeline(int stages, int micro_batches,
                                   const examples::Devices& devices = {}) {
  std::vector<rpc::Pipeline::Stage> modules;
  modules.reserve(stages);
  for (int stage = 0; stage < stages; ++stage) {
    const int first = kBlocks * stage / stages;
    const int end = kBlocks * (stage + 1) / stages;
    const rpc::Placement host(stage + 1, devices.of(stage + 1));
    modules.emplace_back(rpc::RemoteModule<Stage>(host, first, end));
  }
  return {modules, micro_batches};
}

}  // namespace resnet
