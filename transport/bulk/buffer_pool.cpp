#include <algorithm>
#include <bit>
#include <cstring>
#include <future>
#include <malloc.h>
#include <new>
#include <sys/mman.h>
#include <vector>

#include <tensorcall/base/fork.h>
#include <tensorcall/transport/bulk/buffer_pool.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall::detail {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20U;
constexpr std::align_val_t kBufferAlignment{64};
constexpr std::chrono::seconds kLongestIdleTime{3};
// A new buffer of this size takes the place of idle ones, so that growing calls do not pile them
// up.
constexpr size_t kLeastBytesToReplace = size_t{32} << 20U;
constexpr size_t kLeastBytesToTrim = size_t{16} << 20U;
constexpr size_t kLeastBytesToShare = kHugePageBytes;
constexpr size_t kLeastBytesForTwoThreads = size_t{8} << 20U;

/// Rounds up by at most an eighth, so that tensors of similar sizes reuse each other's buffers.
size_t capacity_for(size_t size) {
  const size_t step = std::max<size_t>(std::bit_floor(size) / 8, 4096);
  return (size + step - 1) / step * step;
}

/// Large buffers bypass malloc, which may keep what is freed.
void* allocate_buffer(size_t capacity) {
  if (capacity < kHugePageBytes) {
    return ::operator new(capacity, kBufferAlignment);
  }
  void* const mapped = ::mmap(nullptr, capacity + kHugePageBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    throw std::bad_alloc();
  }
  const size_t before = -reinterpret_cast<uintptr_t>(mapped) % kHugePageBytes;
  char* const data = static_cast<char*>(mapped) + before;
  if (before != 0) {
    ::munmap(mapped, before);
  }
  ::munmap(data + capacity, kHugePageBytes - before);
  ::madvise(data, capacity, MADV_HUGEPAGE);  // Only a hint, so a refusal is fine.
  return data;
}

struct CopyRange {
  char* to;
  const char* from;
  size_t size;
};

/// One core cannot fill the memory bus, so a second thread helps with a large copy.
void copy_all(const std::vector<CopyRange>& ranges, size_t total) {
  std::atomic<size_t> next = 0;
  const auto copy = [&] {
    for (size_t index = next++; index < ranges.size(); index = next++) {
      std::memcpy(ranges[index].to, ranges[index].from, ranges[index].size);
    }
  };
  if (total < kLeastBytesForTwoThreads) {
    return copy();
  }
  // With both policies, a thread that the system refuses is no error.
  const std::future<void> helper = std::async(std::launch::async | std::launch::deferred, copy);
  copy();
  helper.wait();
}

}  // namespace

struct BufferPool::Buffer {
  void* data;
  size_t capacity;
  std::weak_ptr<BufferPool> pool;
  uint64_t depth = fork_depth();
  Clock::time_point idle_since = {};
  /// If not null, this owns the memory.
  std::unique_ptr<SharedSnapshot> shared = nullptr;
};

void BufferPool::Free::operator()(Buffer* buffer) const {
  if (buffer->capacity < kHugePageBytes) {
    ::operator delete(buffer->data, kBufferAlignment);
  } else if (buffer->data != nullptr && !buffer->shared) {
    ::munmap(buffer->data, buffer->capacity);
  }
  delete buffer;
}

Blob BufferPool::allocate(size_t size) {
  const size_t capacity = capacity_for(size);
  BufferPtr buffer = take_idle(capacity, Sharing::Private);
  if (!buffer) {
    if (size_t freed = 0; capacity >= kLeastBytesToReplace) {
      free_oldest([&](const Buffer& idle) {
        return std::exchange(freed, freed + idle.capacity) < capacity;
      });
    }
    buffer.reset(new Buffer{nullptr, capacity, weak_from_this()});
    allocate_with([&] { buffer->data = allocate_buffer(capacity); });
  }
  return blob_over(std::move(buffer), size);
}

Blob BufferPool::allocate_shared(size_t size) {
  const size_t capacity = capacity_for(size);
  BufferPtr buffer = take_idle(capacity, Sharing::Shared);
  if (!buffer) {
    auto shared = SharedSnapshot::create(capacity);
    if (!shared) {
      return {};
    }
    buffer.reset(new Buffer{shared->data(), capacity, weak_from_this()});
    buffer->shared = std::move(shared);
  }
  return blob_over(std::move(buffer), size);
}

const SharedSnapshot* BufferPool::shared_snapshot_of(const Blob& blob) {
  const auto* buffer = blob.storage.data_ptr().cast_context<Buffer>(&give_back);
  return buffer != nullptr && blob.offset == 0 ? buffer->shared.get() : nullptr;
}

Blob BufferPool::blob_over(BufferPtr buffer, size_t size) {
  void* data = buffer->data;
  return Blob::over({data, buffer.release(), &give_back, c10::kCPU}, size);
}

void BufferPool::allocate_with(c10::function_ref<void()> step) {
  try {
    step();
  } catch (const std::bad_alloc&) {
    free_idle();
    step();
  }
}

void BufferPool::free_idle() {
  free_oldest([](const Buffer&) { return true; });
}

void BufferPool::free_stale() {
  const Clock::time_point stale = Clock::now() - kLongestIdleTime;
  bool had_stale = false;
  free_oldest([&](const Buffer& idle) {
    had_stale |= idle.idle_since <= stale;
    return idle.idle_since <= stale;
  });
  // Trimming walks the whole heap, so it waits for the end of a burst.
  if (had_stale && idle_bytes() == 0 && untrimmed_bytes_.exchange(0) >= kLeastBytesToTrim) {
#ifdef __GLIBC__
    ::malloc_trim(0);
#endif
  }
}

void BufferPool::free_oldest(c10::function_ref<bool(const Buffer&)> is_due) {
  std::vector<BufferPtr> due;  // They are freed after the lock is released.
  const std::scoped_lock lock(mutex_);
  for (; !idle_.empty() && is_due(*idle_.front()); idle_.pop_front()) {
    idle_bytes_ -= idle_.front()->capacity;
    untrimmed_bytes_ += idle_.front()->capacity;
    due.push_back(std::move(idle_.front()));
  }
}

void BufferPool::snapshot(Message& message, Sharing sharing) {
  std::vector<std::pair<Blob*, Blob>> copies;
  std::vector<CopyRange> ranges;
  size_t total = 0;
  for (Blob& blob : message.blobs) {
    const bool shares =
        sharing == Sharing::Shared && !blob.is_on_device() && blob.size >= kLeastBytesToShare;
    const bool could_change = blob.may_change && !is_exclusive(blob.storage);
    Blob copy = shares ? allocate_shared(blob.size) : Blob();
    if (!copy.storage && could_change) {
      copy = allocate(blob.size);
    }
    if (copy.storage) {
      const size_t half = blob.size / 2;
      ranges.push_back({copy.data(), blob.data(), half});
      ranges.push_back({copy.data() + half, blob.data() + half, blob.size - half});
      total += blob.size;
      copy.target = blob.target;
      copies.emplace_back(&blob, std::move(copy));
    }
  }
  if (!copies.empty()) {
    copy_all(ranges, total);
  }
  for (auto& [blob, copy] : copies) {
    *blob = std::move(copy);
  }
}

size_t BufferPool::idle_bytes() const {
  const std::scoped_lock lock(mutex_);
  return idle_bytes_;
}

BufferPool::BufferPtr BufferPool::take_idle(size_t capacity, Sharing sharing) {
  const std::scoped_lock lock(mutex_);
  // The newest is the likeliest to be in a cache.
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const BufferPtr& buffer) {
    return buffer->capacity == capacity &&
           (buffer->shared
                ? sharing == Sharing::Shared && !buffer->shared->is_mapped_by_a_receiver()
                : sharing == Sharing::Private);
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
  buffer->idle_since = Clock::now();
  std::unique_lock lock(pool->mutex_);
  pool->idle_bytes_ += buffer->capacity;
  pool->idle_.push_back(std::move(buffer));
  if (pool->idle_bytes_ > pool->max_idle_bytes_) {
    lock.unlock();
    pool->free_oldest([&](const Buffer&) { return pool->idle_bytes_ > pool->max_idle_bytes_; });
  }
}

}  // namespace tensorcall::detail
