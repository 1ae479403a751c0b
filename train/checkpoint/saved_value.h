#pragma once

// Stores a c10::IValue as JSON and tensors. Only data is stored, so reading it runs no code.

#include <functional>
#include <string>
#include <vector>

#include <tensorcall/train/files/tensor_bytes.h>

namespace c10 {
struct IValue;
}

namespace tensorcall::detail {

struct SavedValue {
  std::string json;
  /// The names of the tensors that it refers to.
  std::vector<std::string> tensors;
};

using TensorSource = std::function<at::Tensor(const std::string& name)>;

// Both throw a std::runtime_error that gives the cause.

/// Adds the value's tensors to `tensors`, uncopied, under names that start with `name`.
SavedValue save_value(const c10::IValue& value, const std::string& name, NamedTensors& tensors);
c10::IValue restore_value(const SavedValue& saved, const TensorSource& source);

}  // namespace tensorcall::detail
