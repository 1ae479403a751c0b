#pragma once

#include <ATen/core/Tensor.h>

#include <tensorcall/wire/reader.h>
#include <tensorcall/wire/writer.h>

// The geometry and data of a dense tensor, which may be a part of a sparse one.

namespace tensorcall::detail {

inline constexpr size_t kMaxDimensions = 64;

void write_extents(Writer& out, c10::IntArrayRef extents);
c10::DimVector read_extents(Reader& in);

at::Tensor tensor_over(Blob blob, c10::ScalarType dtype, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides);

/// `target` is the device that the receiver is to put the tensor on.
void write_dense(Writer& out, const at::Tensor& tensor, c10::Device target);
/// `source` is the sender's device. The result is wherever the transport has put the data.
at::Tensor read_dense(Reader& in, c10::Device source);

}  // namespace tensorcall::detail
