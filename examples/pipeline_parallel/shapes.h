// The data: noisy pictures of a ring, a square, a plus or a cross, of any size and place.
#pragma once

#include <cstdint>

#include <torch/torch.h>

namespace resnet {

inline constexpr std::int64_t kShapes = 4;
inline constexpr std::int64_t kPixels = 16;

struct Pictures {
  at::Tensor pixels;  ///< [count, 1, kPixels, kPixels]
  at::Tensor shapes;  ///< [count]
};

/// New ones on every call, from libtorch's generator.
inline Pictures draw_pictures(std::int64_t count) {
  const auto between = [&](double low, double high) {
    return torch::empty({count, 1, 1}).uniform_(low, high);
  };
  const at::Tensor radius = between(3, 5);
  const at::Tensor axis = torch::arange(kPixels);
  const at::Tensor x = (axis.view({1, -1}) - between(5, kPixels - 6)).abs();
  const at::Tensor y = (axis.view({-1, 1}) - between(5, kPixels - 6)).abs();
  const at::Tensor outside = (x.maximum(y) - radius).relu();

  // How far each pixel is from the line of each shape.
  const at::Tensor distances =
      torch::stack({(x.hypot(y) - radius).abs(), (x.maximum(y) - radius).abs(),
                    x.minimum(y) + outside, (x - y).abs() * 0.7 + outside});
  const at::Tensor shapes = torch::randint(kShapes, {count}, torch::kLong);
  const at::Tensor ink = (1 - distances.index({shapes, torch::arange(count)})).relu();
  return {(ink + 0.15 * torch::randn_like(ink)).unsqueeze(1), shapes};
}

}  // namespace resnet
