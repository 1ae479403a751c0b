#include <algorithm>
#include <numeric>
#include <utility>

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/util/safe_numerics.h>

#include <tensorcall/wire/error.h>
#include <tensorcall/wire/scalar_codecs.h>
#include <tensorcall/wire/tensor_codec.h>

namespace tensorcall {
namespace {

enum class Form : uint8_t { Undefined, Dense, Coo, Csr, Csc, Bsr, Bsc };

constexpr std::array<std::pair<Form, c10::Layout>, 6> kLayouts{{{Form::Dense, c10::kStrided},
                                                                {Form::Coo, c10::kSparse},
                                                                {Form::Csr, c10::kSparseCsr},
                                                                {Form::Csc, c10::kSparseCsc},
                                                                {Form::Bsr, c10::kSparseBsr},
                                                                {Form::Bsc, c10::kSparseBsc}}};
constexpr size_t kMaxDimensions = 64;

Form form_of(const at::Tensor& tensor) {
  const auto refuse = [](const std::string& kind) {
    return UsageError("cannot send " + kind + "; convert it to a dense or sparse CPU tensor first");
  };
  if (tensor.is_nested()) {
    throw refuse("a nested tensor");
  }
  if (tensor.is_quantized()) {
    throw refuse("a quantized tensor");
  }
  if (!tensor.is_cpu()) {
    throw refuse("a tensor on device " + tensor.device().str());
  }
  if (std::cmp_greater(tensor.dim(), kMaxDimensions)) {
    throw UsageError("cannot send a tensor of more than 64 dimensions");
  }
  for (const auto& [form, layout] : kLayouts) {
    if (layout == tensor.layout()) {
      return form;
    }
  }
  throw refuse(c10::str("a tensor with layout ", tensor.layout()));
}

c10::Layout layout_of(Form form) {
  for (const auto& [known, layout] : kLayouts) {
    if (known == form) {
      return layout;
    }
  }
  Reader::fail("a tensor has an unknown layout");
}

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

/// The same values with no lazy flag, in memory without gaps or overlaps.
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

void write_dense(Writer& out, const at::Tensor& source) {
  const at::Tensor tensor = packed(source);
  out.write(tensor.scalar_type());
  write_extents(out, tensor.sizes());
  write_extents(out, tensor.strides());
  const size_t size = tensor.nbytes();
  if (size > detail::kMaxInlineTensorBytes) {
    const size_t offset = static_cast<size_t>(tensor.storage_offset()) * tensor.itemsize();
    out.write_blob({tensor.storage(), offset, size});
  } else if (size != 0) {
    out.write_bytes(tensor.const_data_ptr(), size);
  }
}

/// The bytes that a tensor of this geometry covers. They must have no gap or overlap.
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

at::Tensor read_dense(Reader& in) {
  const auto dtype = in.read<c10::ScalarType>();
  if (static_cast<uint8_t>(dtype) >= static_cast<uint8_t>(c10::ScalarType::Undefined) ||
      c10::isQIntType(dtype)) {
    Reader::fail("a tensor has an unknown dtype");
  }
  const c10::DimVector sizes = read_extents(in);
  const c10::DimVector strides = read_extents(in);
  const uint64_t size = checked_size(sizes, strides, dtype);
  if (size <= detail::kMaxInlineTensorBytes) {
    at::Tensor tensor = at::detail::empty_strided_cpu(sizes, strides, dtype);
    in.read_bytes(tensor.mutable_data_ptr(), size);
    return tensor;
  }
  detail::Blob blob = in.read_blob();
  if (blob.size != size) {
    Reader::fail("a tensor's data does not fit its sizes");
  }
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(blob.storage),
                                                         c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                         c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      sizes, strides, static_cast<int64_t>(blob.offset / c10::elementSize(dtype)));
  return tensor;
}

void write_sparse(Writer& out, const at::Tensor& source, Form form) {
  const at::Tensor tensor = source.detach();
  write_extents(out, tensor.sizes());
  if (form == Form::Coo) {
    out.write(tensor.is_coalesced());
    write_dense(out, tensor._indices());
    write_dense(out, tensor._values());
    return;
  }
  const bool by_row = form == Form::Csr || form == Form::Bsr;
  write_dense(out, (by_row ? tensor.crow_indices() : tensor.ccol_indices()).contiguous());
  write_dense(out, (by_row ? tensor.col_indices() : tensor.row_indices()).contiguous());
  write_dense(out, tensor.values());
}

/// libtorch's check of a compressed tensor reads each row before it has compared the rows' bounds
/// with the number of entries.
void check_row_bounds(const at::Tensor& compressed, const at::Tensor& plain) {
  if (compressed.scalar_type() != at::kInt && compressed.scalar_type() != at::kLong) {
    Reader::fail("a sparse tensor's indices are neither int32 nor int64");
  }
  if (compressed.numel() != 0 &&
      (compressed.min().item().toLong() < 0 || compressed.max().item().toLong() > plain.size(-1))) {
    Reader::fail("a sparse tensor's rows reach outside its entries");
  }
}

at::Tensor read_sparse(Reader& in, c10::Layout layout) {
  const c10::DimVector sizes = read_extents(in);
  if (layout == c10::kSparse) {
    const bool coalesced = in.read<bool>();
    const at::Tensor indices = read_dense(in);
    const at::Tensor values = read_dense(in);
    at::_validate_sparse_coo_tensor_args(indices, values, sizes, coalesced);
    return at::_sparse_coo_tensor_unsafe(indices, values, sizes, values.options().layout(layout),
                                         coalesced);
  }
  const at::Tensor compressed = read_dense(in);
  const at::Tensor plain = read_dense(in);
  const at::Tensor values = read_dense(in);
  check_row_bounds(compressed, plain);
  at::_validate_sparse_compressed_tensor_args(compressed, plain, values, sizes, layout);
  return at::_sparse_compressed_tensor_unsafe(compressed, plain, values, sizes,
                                              values.options().layout(layout));
}

void restore_requires_grad(Reader& in, at::Tensor& tensor) {
  if (!tensor.is_floating_point() && !tensor.is_complex()) {
    Reader::fail("a tensor of this dtype cannot require gradients");
  }
  for (const auto& attachment : in.attachments()) {
    if (attachment && attachment->adopt_gradient(tensor)) {
      return;
    }
  }
  tensor.set_requires_grad(true);
}

}  // namespace

void Codec<at::Tensor>::encode(Writer& out, const at::Tensor& tensor) {
  const Form form = tensor.defined() ? form_of(tensor) : Form::Undefined;
  out.write(form);
  if (form == Form::Undefined) {
    return;
  }
  out.count_tensor(tensor);
  out.write(tensor.requires_grad());
  if (form == Form::Dense) {
    write_dense(out, tensor);
  } else {
    write_sparse(out, tensor, form);
  }
}

at::Tensor Codec<at::Tensor>::decode(Reader& in) {
  const auto form = in.read<Form>();
  if (form == Form::Undefined) {
    return {};
  }
  in.count_tensor();
  const bool requires_grad = in.read<bool>();
  try {
    at::Tensor tensor = form == Form::Dense ? read_dense(in) : read_sparse(in, layout_of(form));
    if (requires_grad) {
      restore_requires_grad(in, tensor);
    }
    return tensor;
  } catch (const c10::Error& error) {
    Reader::fail(std::string("a tensor is invalid: ") + error.what_without_backtrace());
  }
}

void Codec<c10::Device>::encode(Writer& out, c10::Device device) {
  out.write(device.str());
}

c10::Device Codec<c10::Device>::decode(Reader& in) {
  const auto text = in.read<std::string>();
  try {
    return {text};
  } catch (const c10::Error&) {
    Reader::fail("'" + printable(text) + "' is not a device");
  }
}

}  // namespace tensorcall
