#include <algorithm>
#include <bit>
#include <cstring>
#include <new>
#include <sys/mman.h>
#include <vector>

#include <c10/core/CPUAllocator.h>

#include <tensorcall/base/fork.h>
#include <tensorcall/transport/bulk/buffer_pool.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall::detail {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20U;

/// Rounds up by at most an eighth, so that tensors of similar sizes reuse each other's buffers.
size_t capacity_for(size_t size) {
  const size_t step = std::max<size_t>(std::bit_floor(size) / 8, 4096);
  return (size + step - 1) / step * step;
}

std::align_val_t alignment_for(size_t capacity) {
  return std::align_val_t{capacity >= kHugePageBytes ? kHugePageBytes : 64};
}

}  // namespace

struct BufferPool::Buffer {
  void* data;
  size_t capacity;
  std::weak_ptr<BufferPool> pool;
  uint64_t depth = fork_depth();
};

void BufferPool::Free::operator()(Buffer* buffer) const {
  ::operator delete(buffer->data, alignment_for(buffer->capacity));
  delete buffer;
}

Blob BufferPool::allocate(size_t size) {
  const size_t capacity = capacity_for(size);
  BufferPtr buffer = take_idle(capacity);
  if (!buffer) {
    buffer.reset(new Buffer{nullptr, capacity, weak_from_this()});
    buffer->data = ::operator new(capacity, alignment_for(capacity));
    if (capacity >= kHugePageBytes) {
      ::madvise(buffer->data, capacity, MADV_HUGEPAGE);  // Only a hint, so a refusal is fine.
    }
  }
  void* data = buffer->data;
  c10::DataPtr pointer(data, buffer.release(), &give_back, c10::kCPU);
  return {c10::Storage(c10::Storage::use_byte_size_t(), size, std::move(pointer),
                       c10::GetCPUAllocator(), /*resizable=*/true),
          0, size};
}

void BufferPool::snapshot(Message& message) {
  for (Blob& blob : message.blobs) {
    if (blob.may_change && !is_exclusive(blob.storage)) {
      Blob copy = allocate(blob.size);
      std::memcpy(copy.data(), blob.data(), blob.size);
      copy.target = blob.target;
      blob = std::move(copy);
    }
  }
}

size_t BufferPool::idle_bytes() const {
  const std::scoped_lock lock(mutex_);
  return idle_bytes_;
}

BufferPool::BufferPtr BufferPool::take_idle(size_t capacity) {
  const std::scoped_lock lock(mutex_);
  // The newest is the likeliest to be in a cache.
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const BufferPtr& buffer) {
    return buffer->capacity == capacity;
  });
  if (found == idle_.rend()) {
    return nullptr;
  }
  BufferPtr buffer = std::move(*found);
  idle_.erase(std::next(found).base());
  idle_bytes_ -= capacity;
  return buffer;
}

void BufferPool::give_back(void* context) {
  BufferPtr buffer(static_cast<Buffer*>(context));
  // In a forked child the pool is the parent's, and its lock may be held for ever.
  const auto pool = buffer->depth == fork_depth() ? buffer->pool.lock() : nullptr;
  if (!pool || buffer->capacity > pool->max_idle_bytes_) {
    return;
  }
  std::vector<BufferPtr> evicted;  // Freed after the lock is released.
  const std::scoped_lock lock(pool->mutex_);
  pool->idle_bytes_ += buffer->capacity;
  pool->idle_.push_back(std::move(buffer));
  while (pool->idle_bytes_ > pool->max_idle_bytes_) {
    pool->idle_bytes_ -= pool->idle_.front()->capacity;
    evicted.push_back(std::move(pool->idle_.front()));
    pool->idle_.pop_front();
  }
}

}  // namespace tensorcall::detail
