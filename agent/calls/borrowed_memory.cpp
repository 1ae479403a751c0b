#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include <c10/core/impl/COW.h>

#include <tensorcall/agent/calls/borrowed_memory.h>
#include <tensorcall/agent/runtime/runtime.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall::detail {
namespace {

void drop_storage(void* storage) {
  delete static_cast<c10::Storage*>(storage);
}

/// Returns the address that a storage's memory has now, as a pointer that holds the storage.
c10::DataPtr pointer_holding(const c10::Storage& storage) {
  return {storage.data_ptr().get(), new c10::Storage(storage), &drop_storage, c10::kCPU};
}

/// Returns null unless the storage's pointer is such a one.
c10::Storage* held_by(const c10::Storage& storage) {
  return storage.data_ptr().cast_context<c10::Storage>(&drop_storage);
}

c10::Storage storage_like(const c10::Storage& model, c10::DataPtr memory) {
  return {c10::Storage::use_byte_size_t(), model.nbytes(), std::move(memory), model.allocator(),
          /*resizable=*/true};
}

/// Returns a storage that keeps this one's memory, whatever becomes of this one. The address stays
/// the same. libtorch's own RefcountedDeleter can free twice when two threads let go at once.
c10::Storage share_ownership(const c10::Storage& storage) {
  if (c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) {
    return c10::impl::cow::lazy_clone_storage(*storage.unsafeGetStorageImpl());
  }
  if (held_by(storage) == nullptr) {
    // The owner has the address before it has the memory, so nothing can throw in between.
    const c10::Storage owner = storage_like(storage, {storage.data_ptr().get(), c10::kCPU});
    owner.set_data_ptr_noswap(storage.set_data_ptr(pointer_holding(owner)));
  }
  return *held_by(storage);
}

}  // namespace

std::shared_ptr<BorrowedMemory> BorrowedMemory::guard(Writer& out, Runtime& agent) {
  std::vector<Blob>& blobs = out.message().blobs;
  if (std::ranges::none_of(blobs, &Blob::is_lent)) {
    return nullptr;
  }
  auto memory = std::make_shared<BorrowedMemory>();
  for (Blob& blob : blobs) {
    if (blob.is_lent && owns_its_memory(blob.storage)) {
      blob.storage = storage_like(blob.storage, pointer_holding(blob.storage));
      memory->aliases_.push_back(blob.storage.getWeakStorageImpl());
    } else if (blob.is_lent) {
      memory->unowned_.push_back(blob.storage);
    }
  }
  if (!memory->unowned_.empty()) {
    memory->released_ = std::make_shared<FutureState>();
    memory->agent_ = agent.weak_from_this();
  }

  static_assert(sizeof flag_ == kIntactFlagBytes);
  c10::DataPtr flag(&memory->flag_, new std::shared_ptr(memory), &on_message_freed, c10::kCPU);
  out.write_blob({.storage = {c10::Storage::use_byte_size_t(), kIntactFlagBytes, std::move(flag)},
                  .size = kIntactFlagBytes,
                  .may_change = false});
  return memory;
}

void BorrowedMemory::revoke() {
  flag_ = 0;
  static constinit std::mutex mutex;  // Several calls may have borrowed one tensor.
  // These go after the lock is released, since the last holder of a tensor of Python's takes the
  // GIL.
  std::vector<c10::Storage> lenders;
  const std::scoped_lock lock(mutex);
  for (const auto& weak : std::exchange(aliases_, {})) {
    if (const c10::Storage alias = weak.lock()) {
      c10::Storage& lender = *held_by(alias);
      lenders.push_back(std::exchange(lender, share_ownership(lender)));
    }
  }
}

void BorrowedMemory::on_message_freed(void* context) {
  const std::unique_ptr<std::shared_ptr<BorrowedMemory>> memory(
      static_cast<std::shared_ptr<BorrowedMemory>*>(context));
  if (const auto agent = (*memory)->agent_.lock()) {
    agent->pool().submit([self = *memory, agent] {
      self->unowned_.clear();
      self->released_->set_value({});
    });
  }
}

bool BorrowedMemory::is_intact(const Blob& flag) {
  // A message that has lost its blobs fails with a better error when its tensors are read.
  if (flag.size != kIntactFlagBytes || flag.is_on_device()) {
    return true;
  }
  // Two pipes may each have carried a half of it, so every bit counts.
  uint64_t bits = 0;
  std::memcpy(&bits, flag.data(), sizeof bits);
  return bits == UINT64_MAX;
}

}  // namespace tensorcall::detail
