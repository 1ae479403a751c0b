#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

namespace tensorcall::detail {

/// Puts `gradient`, which may be undefined, in the place of what the context holds for the leaf.
/// Throws a UsageError unless the context is open on this worker.
void replace_gradient(uint64_t context, const at::Tensor& leaf, at::Tensor gradient);

}  // namespace tensorcall::detail
