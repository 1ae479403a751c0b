// The task: which of four shoppers filled a basket? Each has a quarter of the catalogue that they
// favour, and only the table of items can learn which.
#pragma once

#include <cstdint>

#include <torch/torch.h>

namespace baskets {

inline constexpr std::int64_t kItems = 2000;
inline constexpr std::int64_t kShoppers = 4;
inline constexpr std::int64_t kBasketSize = 8;

struct Baskets {
  at::Tensor items;     ///< [count, kBasketSize]
  at::Tensor shoppers;  ///< [count]
};

/// New ones on every call, from libtorch's generator. Three picks in ten are from any shelf.
inline Baskets draw_baskets(std::int64_t count, c10::Device device) {
  const at::Tensor shoppers = torch::randint(kShoppers, {count}, torch::kLong);
  const at::Tensor any = torch::randint(kItems, {count, kBasketSize}, torch::kLong);
  const at::Tensor favoured = any - any.remainder(kShoppers) + shoppers.unsqueeze(1);
  const at::Tensor items = torch::where(torch::rand({count, kBasketSize}) < 0.3, any, favoured);
  return {items.to(device), shoppers.to(device)};
}

}  // namespace baskets
