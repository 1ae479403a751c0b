#include <algorithm>
#include <numeric>
#include <utility>

#include <ATen/EmptyTensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/util/safe_numerics.h>

#include <tensorcall/wire/dense_tensor.h>
#include <tensorcall/wire/scalar_codecs.h>

namespace tensorcall::detail {
namespace {

/// Returns the same values with no lazy flag, in memory without gaps or overlaps.
at::Tensor packed(const at::Tensor& tensor) {
  const bool lazy = tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor();
  if (!lazy && tensor.is_non_overlapping_and_dense()) {
    return tensor;
  }
  const c10::NoGradGuard no_grad;
  if (tensor._is_zerotensor()) {
    return at::zeros(tensor.sizes(), tensor.options());
  }
  const at::Tensor resolved = tensor.resolve_conj().resolve_neg();
  return resolved.is_non_overlapping_and_dense() ? resolved : resolved.contiguous();
}

/// A device's tensor is always copied, on the current stream. The host cannot tell when a transfer
/// has read it, so a caller could never know when the original may change again.
at::Tensor packed_copy(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  const at::Tensor result = packed(tensor);
  return result.is_same(tensor) ? tensor.clone() : result;
}

bool is_blob(uint64_t size, c10::Device source) {
  return size > (source.is_cpu() ? kMaxInlineTensorBytes : 0);
}

/// Returns the bytes that a tensor of this geometry covers. They must have no gap or overlap.
uint64_t checked_size(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype) {
  if (sizes.size() != strides.size()) {
    Reader::fail("a tensor's sizes and strides differ in number");
  }
  if (std::ranges::find(sizes, 0) != sizes.end()) {
    return 0;
  }
  c10::DimVector order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t dimension) { return strides[dimension]; });
  uint64_t elements = 1;
  bool overflow = false;
  for (const int64_t dimension : order) {
    if (sizes[dimension] != 1 && std::cmp_not_equal(strides[dimension], elements)) {
      Reader::fail("a tensor's strides do not fit its sizes");
    }
    overflow |= c10::mul_overflows(elements, static_cast<uint64_t>(sizes[dimension]), &elements);
  }
  uint64_t bytes = 0;
  if (overflow || c10::mul_overflows(elements, uint64_t{c10::elementSize(dtype)}, &bytes)) {
    Reader::fail("a tensor's size overflows");
  }
  return bytes;
}

}  // namespace

void write_extents(Writer& out, c10::IntArrayRef extents) {
  out.write_size(extents.size());
  for (const int64_t extent : extents) {
    out.write_size(static_cast<uint64_t>(extent));
  }
}

c10::DimVector read_extents(Reader& in) {
  const size_t count = in.read_count();
  if (count > kMaxDimensions) {
    Reader::fail("a tensor has too many dimensions");
  }
  c10::DimVector extents(count);
  for (int64_t& extent : extents) {
    extent = static_cast<int64_t>(in.read_size());
    if (extent < 0) {
      Reader::fail("a tensor has a negative size or stride");
    }
  }
  return extents;
}

at::Tensor tensor_over(Blob blob, c10::ScalarType dtype, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(dtype, c10::kStrided, blob.storage.device()));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(blob.storage), keys,
                                                         c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      sizes, strides, static_cast<int64_t>(blob.offset / c10::elementSize(dtype)));
  return tensor;
}

void write_dense(Writer& out, const at::Tensor& tensor, c10::Device target) {
  const c10::Device source = tensor.device();
  const at::Tensor dense = source.is_cpu() ? packed(tensor) : packed_copy(tensor);
  out.write(dense.scalar_type());
  write_extents(out, dense.sizes());
  write_extents(out, dense.strides());
  const size_t size = dense.nbytes();
  if (is_blob(size, source)) {
    const size_t offset = static_cast<size_t>(dense.storage_offset()) * dense.itemsize();
    out.write_blob({dense.storage(), offset, size,
                    source.is_cpu() && target.is_cpu() ? std::nullopt : std::optional(target),
                    source.is_cpu()});
  } else if (size != 0) {
    out.write_bytes(dense.const_data_ptr(), size);
  }
}

at::Tensor read_dense(Reader& in, c10::Device source) {
  const auto dtype = in.read<c10::ScalarType>();
  if (static_cast<uint8_t>(dtype) >= static_cast<uint8_t>(c10::ScalarType::Undefined) ||
      c10::isQIntType(dtype)) {
    Reader::fail("a tensor has an unknown dtype");
  }
  const c10::DimVector sizes = read_extents(in);
  const c10::DimVector strides = read_extents(in);
  const uint64_t size = checked_size(sizes, strides, dtype);
  if (!is_blob(size, source)) {
    at::Tensor tensor = at::detail::empty_strided_cpu(sizes, strides, dtype);
    in.read_bytes(tensor.mutable_data_ptr(), size);
    return tensor;
  }
  Blob blob = in.read_blob();
  if (blob.size != size) {
    Reader::fail("a tensor's data does not fit its sizes");
  }
  return tensor_over(std::move(blob), dtype, sizes, strides);
}

}  // namespace tensorcall::detail
