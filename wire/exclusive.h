#pragma once

// These tell whether memory can be kept or changed without a copy, because nothing else can see it.

#include <atomic>
#include <cstddef>

#include <ATen/core/Tensor.h>

namespace tensorcall::detail {

/// A storage that cannot be resized may be a view of memory that is not its own (from_blob).
inline bool owns_its_memory(const c10::Storage& storage) {
  return storage.resizable();
}

/// `handles` is how many of the storage's holders the caller has.
inline bool is_exclusive(const c10::Storage& storage, size_t handles = 1) {
  const bool exclusive = storage.use_count() == handles && owns_its_memory(storage);
  // The count is read with no ordering, and what the other holders did must come before our use.
  std::atomic_thread_fence(std::memory_order_acquire);
  return exclusive;
}

/// Only a dense tensor can be exclusive.
inline bool is_exclusive(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor._is_zerotensor() ||
      !tensor.has_storage() || tensor.use_count() != 1 || !tensor.is_non_overlapping_and_dense()) {
    return false;
  }
  if (tensor.is_view()) {
    return tensor._base().use_count() == 1 && is_exclusive(tensor.storage(), 2);
  }
  return is_exclusive(tensor.storage());
}

}  // namespace tensorcall::detail
