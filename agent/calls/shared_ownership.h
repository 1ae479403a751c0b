#pragma once

#include <memory>

#include <c10/core/Storage.h>

namespace tensorcall::detail {

/// Returns a share in the memory that a storage has now, which stays valid when the storage is
/// resized. The storage keeps its address and its context, by which libtorch knows pinned and
/// ordinary memory. Only its deleter changes.
///
/// No other thread may be changing the storage, other than by this function.
std::shared_ptr<void> share_ownership(const c10::Storage& storage);

}  // namespace tensorcall::detail
