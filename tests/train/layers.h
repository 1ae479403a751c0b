// Small modules with names, buffers and randomness, for the tests of what is saved and loaded.
#pragma once

#include "train/spread_weights.h"

namespace tensorcall::test {

/// The layers from `first` up to `last` of a deep network, named by those numbers.
struct Blocks : torch::nn::Module {
  Blocks(int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      const auto line = register_module("line" + std::to_string(i), torch::nn::Linear(4, 4));
      layers.emplace_back(line,
                          register_module("norm" + std::to_string(i), torch::nn::BatchNorm1d(4)));
    }
  }

  at::Tensor forward(at::Tensor x) {
    for (auto& [line, norm] : layers) {
      x = torch::dropout(norm(line(x)), 0.3, is_training());
    }
    return x;
  }

  std::vector<std::pair<torch::nn::Linear, torch::nn::BatchNorm1d>> layers;
};

struct OtherBlocks : Blocks {
  using Blocks::Blocks;
};

/// Has no parameter.
struct Noise : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return x + sum.add_(torch::rand({})); }

  at::Tensor sum = register_buffer("sum", torch::zeros({}));
};

inline RemoteModule<Blocks> blocks(int host, int64_t first, int64_t last) {
  return RemoteModule<Blocks>(host, first, last);
}

inline at::Tensor as_dtype(const at::Tensor& bytes, at::ScalarType dtype) {
  return bytes.view(dtype);
}

inline at::Tensor zeros(int64_t size) {
  return torch::zeros({size});
}

inline void serve_layers(Setup& worker) {
  serve_weights(worker);
  worker.registry.add_module<Blocks, int64_t, int64_t>()
      .add_module<OtherBlocks, int64_t, int64_t>()
      .add_module<Noise>()
      .add<&as_dtype, &zeros>();
}

}  // namespace tensorcall::test
