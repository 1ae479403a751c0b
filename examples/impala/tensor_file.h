// Policies and checkpoints are files of `torch.save` that hold a tuple of (name, tensor) pairs.
// Python's `torch.load` refuses a dict from libtorch unless it may run code.
#pragma once

#include <filesystem>
#include <string>

#include "impala/messages.h"

namespace impala {

/// A crash leaves the earlier file whole.
void write_tensors(const std::filesystem::path& path, const Weights& tensors);

/// The std::runtime_error gives the cause, and not the path.
Weights read_tensors(const std::filesystem::path& path);

/// Throws a std::runtime_error that names the tensor if it is missing.
const at::Tensor& tensor_named(const Weights& tensors, const std::string& name);

}  // namespace impala
