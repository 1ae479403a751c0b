// The task: which of three interleaved spirals does a point lie on?
#pragma once

#include <cstdint>
#include <numbers>

#include <torch/torch.h>

namespace spirals {

inline constexpr std::int64_t kArms = 3;

struct Points {
  at::Tensor positions;  ///< [count, 2]
  at::Tensor arms;       ///< [count]
};

/// New ones on every call, from libtorch's generator.
inline Points draw_points(std::int64_t count, c10::Device device) {
  const at::Tensor arms = torch::randint(kArms, {count}, torch::kLong);
  const at::Tensor radius = torch::empty({count}).uniform_(0.3, 2);
  const at::Tensor turns = arms.div(kArms) + 0.6 * radius + 0.04 * torch::randn({count});
  const at::Tensor angle = 2 * std::numbers::pi * turns;
  return {torch::stack({radius * angle.cos(), radius * angle.sin()}, 1).to(device),
          arms.to(device)};
}

inline torch::nn::Sequential make_network(c10::Device device) {
  using torch::nn::Linear;
  using torch::nn::ReLU;
  torch::nn::Sequential network(Linear(2, 64), ReLU(), Linear(64, 64), ReLU(), Linear(64, kArms));
  network->to(device);
  return network;
}

}  // namespace spirals
