#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace tensorcall {

/// What a file's header says about one tensor.
struct TensorInfo {
  std::string name;
  c10::ScalarType dtype = c10::ScalarType::Float;
  std::vector<int64_t> shape;

  bool operator==(const TensorInfo&) const = default;
};

}  // namespace tensorcall
