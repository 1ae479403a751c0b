#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace tensorcall::detail {

/// Returns the dense tensors that a sparse one consists of: its indices, and last its values.
inline std::vector<at::Tensor> parts_of_sparse(const at::Tensor& sparse) {
  const at::Tensor tensor = sparse.detach();
  switch (tensor.layout()) {
    case c10::kSparse:
      return {tensor._indices(), tensor._values()};
    case c10::kSparseCsr:
    case c10::kSparseBsr:
      return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    default:
      return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
  }
}

}  // namespace tensorcall::detail
