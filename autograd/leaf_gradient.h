#pragma once

#include <ATen/core/Tensor.h>

namespace tensorcall::autograd {

struct LeafGradient {
  at::Tensor leaf;
  at::Tensor gradient;
};

}  // namespace tensorcall::autograd
