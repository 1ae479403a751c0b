// Small tensors of doubles, for checking gradients.
#pragma once

#include <vector>

#include "catch_and_torch.h"

namespace tensorcall::test {

using at::Tensor;

inline Tensor values(const std::vector<double>& numbers) {
  return torch::tensor(numbers, torch::kFloat64);
}

inline Tensor leaf(const std::vector<double>& numbers) {
  return values(numbers).requires_grad_();
}

/// Whether both are defined, and agree in shape and values.
inline bool same(const Tensor& a, const Tensor& b) {
  return a.defined() && b.defined() && a.sizes() == b.sizes() && a.allclose(b, 1e-9, 1e-12);
}

}  // namespace tensorcall::test
