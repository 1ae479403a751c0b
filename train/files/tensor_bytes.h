#pragma once

// Moves the elements of tensors as bytes, which also works for the dtypes that have no kernels.

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/base/whole_file.h>
#include <tensorcall/train/files/tensor_info.h>

namespace tensorcall::detail {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

TensorInfo info_of(const std::string& name, const at::Tensor& tensor);
/// As in "Float[2, 3]".
std::string dtype_and_shape(const TensorInfo& info);

/// A plain tensor whose memory goes back to the system when it dies. With malloc's, a stream of
/// large tensors fragments the heap until the process holds nearly all of them.
at::Tensor empty_tensor(const TensorInfo& info);
/// The same values in a dense, contiguous tensor on the CPU. It may share the tensor's memory.
at::Tensor plain_tensor(const at::Tensor& tensor);
/// Likewise, in memory of its own.
at::Tensor plain_copy(const at::Tensor& tensor);
/// The memory of a plain tensor.
std::span<char> bytes_of(const at::Tensor& plain);
bool have_same_bytes(const at::Tensor& a, const at::Tensor& b);

/// Gives `target` the values of a tensor of its shape and dtype, and records no graph. The target
/// may be sparse, an expanded view or an inference tensor.
void overwrite(const at::Tensor& target, const at::Tensor& values);

/// Throws a std::runtime_error with the cause alone.
at::Tensor read_tensor_at(const InputFile& file, uint64_t offset, const TensorInfo& info);

/// Quotes a name from a file for an error, escaped and shortened.
std::string quoted_name(std::string_view name);

}  // namespace tensorcall::detail
