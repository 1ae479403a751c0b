#include <algorithm>
#include <optional>
#include <type_traits>
#include <utility>

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_coalesced_native.h>
#include <ATen/ops/_indices_native.h>
#include <ATen/ops/_nnz_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors_native.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_native.h>
#include <ATen/ops/_values_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/clone_native.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/copy_sparse_to_sparse_native.h>
#include <ATen/ops/dense_dim_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/indices_native.h>
#include <ATen/ops/is_coalesced_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/sparse_dim_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/values_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>

#include "late_device/kernels.h"
#include "late_device/late_device.h"

namespace tensorcall::test::late {
namespace {

constexpr c10::DispatchKeySet kDenseKeys(c10::DispatchKey::PrivateUse1);

at::Tensor make_empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                      std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                      std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "only CPU tensors can be pinned");
  const c10::DeviceGuard guard(device.value_or(current_device()));
  return at::detail::empty_generic(sizes, device_allocator(), kDenseKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor make_empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                              std::optional<at::ScalarType> dtype,
                              std::optional<at::Layout> /*layout*/,
                              std::optional<at::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "only CPU tensors can be pinned");
  const c10::DeviceGuard guard(device.value_or(current_device()));
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kDenseKeys,
                                           c10::dtype_or_default(dtype));
}

void grow_to_fit(const at::Tensor& tensor) {
  const std::size_t bytes = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) {
    resize_storage(tensor.storage(), bytes);
  }
}

const at::Tensor& resize_tensor(const at::Tensor& self, at::IntArrayRef sizes,
                                std::optional<at::MemoryFormat> format) {
  if (self.sizes() != sizes) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    grow_to_fit(self);
  }
  if (format) {
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the schema asks for it
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, std::int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(), "a tensor on ", self.device(),
              " cannot take a storage on ", storage.device());
  c10::TensorImpl& tensor = *self.unsafeGetTensorImpl();
  tensor.set_storage_keep_dtype(std::move(storage));
  tensor.set_storage_offset(offset);
  if (strides.empty()) {
    tensor.set_sizes_contiguous(sizes);
  } else {
    tensor.set_sizes_and_strides(sizes, strides);
  }
  grow_to_fit(self);
  return self;
}

// Module::to needs this, and libtorch's own answer knows only the devices that it was built with.
bool can_take_data(const at::Tensor& self, const at::Tensor& other) {
  return self.layout() == other.layout();
}

void record_tensor(at::Tensor& self, at::Stream stream) {
  record_use(self.storage().data_ptr(), stream);
}

// `to` and `from` are CPU tensors or aliases.
void enqueue_copy(c10::Stream stream, const at::Tensor& to, const at::Tensor& from) {
  enqueue(stream, {block_of(to), block_of(from)}, [to, from] {
    const at::AutoDispatchBelowADInplaceOrView plain;
    to.copy_(from);
  });
}

at::Tensor& copy_tensor(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  if (source._is_zerotensor()) {
    return self.zero_();
  }
  const at::AutoDispatchBelowADInplaceOrView plain;
  const at::Tensor to = host_alias(self);
  const at::Tensor from = host_alias(source).expand(self.sizes());
  if (self.numel() == 0) {
    return self;
  }

  if (!self.is_cpu() && !source.is_cpu()) {
    const c10::Stream reader = current_stream(source.device());
    const c10::Stream writer = current_stream(self.device());
    wait(reader, writer);
    enqueue_copy(reader, to, from);
    wait(writer, reader);
    return self;
  }

  const c10::Stream stream = current_stream(self.is_cpu() ? source.device() : self.device());
  const auto pinned = block_of(self.is_cpu() ? self : source);
  if (pinned) {
    record_use(*pinned, stream);
  }
  enqueue_copy(stream, to, source.is_cpu() && !pinned ? from.clone() : from);
  if (pinned ? !non_blocking : self.is_cpu()) {
    synchronize(stream);
  }
  return self;
}

// A new sparse tensor starts on the current device, so this makes that the arguments' device, as
// libtorch does around CUDA's kernels.
template <auto Kernel>
struct Guarded;

template <class... Args, at::Tensor (*Kernel)(Args...)>
struct Guarded<Kernel> {
  static at::Tensor call(Args... arguments) {
    c10::OptionalDeviceGuard guard;
    const auto visit = [&]<class T>(const T& argument) {
      if constexpr (std::is_same_v<T, at::Tensor>) {
        guard.reset_device(argument.device());
      } else if constexpr (std::is_same_v<T, std::optional<at::Device>>) {
        guard.reset_device(argument.value_or(current_device()));
      }
    };
    (visit(arguments), ...);
    return Kernel(arguments...);
  }
};

}  // namespace

at::Tensor host_alias(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(),
                   c10::DataPtr(storage.data_ptr().get(), c10::kCPU)),
      c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

std::shared_ptr<Block> block_of(const at::Tensor& tensor) {
  return block_at(tensor.storage().data());
}

at::Tensor deliver(const at::Tensor& result, c10::Device device) {
  if (!result.defined()) {
    return result;
  }
  const at::Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
  at::Tensor delivered =
      make_empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, device, {});
  enqueue_copy(current_stream(device), host_alias(delivered), dense);
  return delivered;
}

void resize_storage(const c10::Storage& storage, std::size_t bytes) {
  TORCH_CHECK(storage.resizable(), "the storage is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr memory = device_allocator()->allocate(bytes);
  device_allocator()->copy_data(memory.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

// Plain function pointers: TORCH_FN would compile a wrapper for each kernel, not each signature.
void add_tensor_kernels(torch::Library& table) {
  table.impl("empty.memory_format", &make_empty);
  table.impl("empty_strided", &make_empty_strided);
  table.impl("resize_", &resize_tensor);
  table.impl("set_.source_Storage_storage_offset", &set_storage);
  table.impl("_has_compatible_shallow_copy_type", &can_take_data);
  table.impl("record_stream", &record_tensor);
  table.impl("copy_", &copy_tensor);

  // These touch no element, so libtorch's own serve any device.
  table.impl("set_.source_Storage", &at::native::set_);
  table.impl("set_.source_Tensor", &at::native::set_tensor_);
  table.impl("is_set_to", &at::native::is_set_to);
  table.impl("as_strided", &at::native::as_strided_tensorimpl);
  table.impl("view", &at::native::view);
  table.impl("_reshape_alias", &at::native::_reshape_alias);
  table.impl("unfold", &at::native::unfold);
  table.impl("view_as_real", &at::native::view_as_real);
  table.impl("view_as_complex", &at::native::view_as_complex);
}

void add_sparse_kernels(torch::Library& table) {
  table.impl("_sparse_coo_tensor_with_dims", &Guarded<&at::native::new_with_dims_sparse>::call);
  table.impl("_sparse_coo_tensor_with_dims_and_tensors",
             &Guarded<&at::native::new_with_dims_and_tensor_sparse_symint>::call);
  table.impl("empty.memory_format", &Guarded<&at::native::empty_sparse>::call);
  table.impl("empty_like", &at::native::empty_like_sparse_coo);
  table.impl("clone", &Guarded<&at::native::clone_sparse>::call);
  table.impl("copy_", &at::native::copy_sparse_wrapper_);
  table.impl("copy_sparse_to_sparse_", &at::native::copy_sparse_);
  table.impl("_indices", &at::native::_indices_sparse);
  table.impl("_values", &at::native::_values_sparse);
  table.impl("indices", &at::native::indices_sparse);
  table.impl("values", &at::native::values_sparse);
  table.impl("_nnz", &at::native::_nnz_sparse);
  table.impl("sparse_dim", &at::native::sparse_dim_sparse);
  table.impl("dense_dim", &at::native::dense_dim_sparse);
  table.impl("is_coalesced", &at::native::is_coalesced_sparse);
  table.impl("_coalesced_", &at::native::_coalesced_sparse_);
}

}  // namespace tensorcall::test::late
