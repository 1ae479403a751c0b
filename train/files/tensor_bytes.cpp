#include <algorithm>
#include <memory>
#include <stdexcept>
#include <sys/mman.h>

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <tensorcall/base/error.h>
#include <tensorcall/train/files/tensor_bytes.h>

namespace tensorcall::detail {
namespace {

/// libtorch cannot copy some of its narrow dtypes, but it can copy bytes.
at::Tensor copyable(const at::Tensor& tensor) {
  return tensor.itemsize() == 1 ? tensor.view(c10::kByte) : tensor;
}

void unmap_block(void* context) {
  const std::unique_ptr<std::span<char>> block(static_cast<std::span<char>*>(context));
  ::munmap(block->data(), block->size());
}

}  // namespace

at::Tensor empty_tensor(const TensorInfo& info) {
  constexpr size_t kLeastMappedBytes = size_t{1} << 20U;
  const size_t size =
      at::detail::computeStorageNbytesContiguous(info.shape, c10::elementSize(info.dtype));
  if (size < kLeastMappedBytes) {
    return at::detail::empty_cpu(info.shape, info.dtype);
  }
  void* const data =
      ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw std::runtime_error("there is no memory for the tensor " + quoted_name(info.name));
  }
  c10::DataPtr pointer(data, new std::span(static_cast<char*>(data), size), &unmap_block,
                       c10::kCPU);
  const c10::Storage storage(c10::Storage::use_byte_size_t(), size, std::move(pointer),
                             c10::GetCPUAllocator(), /*resizable=*/true);
  const at::Tensor tensor = at::detail::empty_cpu({0}, info.dtype);
  return tensor.set_(storage, 0, info.shape);
}

TensorInfo info_of(const std::string& name, const at::Tensor& tensor) {
  return {name, tensor.scalar_type(), tensor.sizes().vec()};
}

std::string dtype_and_shape(const TensorInfo& info) {
  return c10::str(info.dtype, c10::IntArrayRef(info.shape));
}

at::Tensor plain_tensor(const at::Tensor& tensor) {
  const c10::NoGradGuard no_graph;
  const at::Tensor dense = tensor.layout() == c10::kStrided ? tensor.detach() : tensor.to_dense();
  return copyable(dense.resolve_conj().resolve_neg()).cpu().contiguous().view(tensor.scalar_type());
}

at::Tensor plain_copy(const at::Tensor& tensor) {
  const at::Tensor plain = plain_tensor(tensor);
  const bool is_shared = tensor.has_storage() && plain.is_alias_of(tensor);
  return is_shared ? copyable(plain).clone().view(tensor.scalar_type()) : plain;
}

std::span<char> bytes_of(const at::Tensor& plain) {
  return {static_cast<char*>(plain.data_ptr()), plain.nbytes()};
}

bool have_same_bytes(const at::Tensor& a, const at::Tensor& b) {
  return info_of({}, a) == info_of({}, b) &&
         std::ranges::equal(bytes_of(plain_tensor(a)), bytes_of(plain_tensor(b)));
}

void overwrite(const at::Tensor& target, const at::Tensor& values) {
  const c10::InferenceMode as_it_was_made(target.is_inference());
  const c10::NoGradGuard no_graph;
  if (target.layout() != c10::kStrided) {
    target.set_data(
        values.to(target.device()).to_sparse(target.layout(), std::nullopt, target.dense_dim()));
    return;
  }
  at::Tensor to = copyable(target.detach());
  at::Tensor from = copyable(values.detach());
  for (int64_t dimension = 0; dimension < to.dim(); ++dimension) {
    if (to.stride(dimension) == 0 && to.size(dimension) > 1) {
      to = to.narrow(dimension, 0, 1);
      from = from.narrow(dimension, 0, 1);
    }
  }
  to.copy_(from);
}

at::Tensor read_tensor_at(const InputFile& file, uint64_t offset, const TensorInfo& info) {
  at::Tensor tensor = empty_tensor(info);
  file.read(offset, bytes_of(tensor));
  // Kernels give wrong results for any other byte in a bool.
  if (info.dtype == c10::kBool &&
      !std::ranges::all_of(bytes_of(tensor), [](char byte) { return byte == 0 || byte == 1; })) {
    throw std::runtime_error("the tensor " + quoted_name(info.name) +
                             " has a bool that is neither 0 nor 1");
  }
  return tensor;
}

std::string quoted_name(std::string_view name) {
  constexpr size_t kLongest = 200;
  return "\"" + printable(std::string(name.substr(0, kLongest))) +
         (name.size() > kLongest ? "...\"" : "\"");
}

}  // namespace tensorcall::detail
