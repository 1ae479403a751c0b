#include <algorithm>
#include <bit>
#include <set>
#include <utility>
#include <vector>

#include <ATen/Context.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/thread_name.h>

#include <tensorcall/base/error.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/base/time.h>
#include <tensorcall/transport/bulk/staging.h>
#include <tensorcall/wire/dense_tensor.h>

namespace tensorcall::detail {
namespace {

// An idle device is done with a small tensor sooner than a thread can sleep and wake.
constexpr std::chrono::microseconds kTimeBeforeNaps{200};
constexpr std::chrono::microseconds kDeviceNap{100};

constexpr size_t kLeastPinnedBlock = size_t{64} << 10U;

at::Tensor as_bytes(const Blob& blob) {
  return tensor_over(blob, c10::kByte, {static_cast<int64_t>(blob.size)}, {1});
}

c10::Storage allocate_storage(size_t size, c10::Allocator* allocator) {
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(size), allocator};
}

/// The blocks that have been pinned. One that nothing else holds is free. `mutex_` guards them.
class PinnedBlocks {
 public:
  /// Returns no storage if no free block is large enough, and no further one may be pinned.
  c10::Storage take(size_t size, c10::DeviceType type) {
    const std::scoped_lock lock(mutex_);
    const auto fitting = std::ranges::lower_bound(blocks_, size, {}, &c10::Storage::nbytes);
    const auto is_free = [](const c10::Storage& block) { return block.use_count() == 1; };
    if (const auto found = std::find_if(fitting, blocks_.end(), is_free); found != blocks_.end()) {
      std::atomic_thread_fence(std::memory_order_acquire);  // Its last reader has finished.
      return *found;
    }
    // libtorch's allocator would round up to a power of two in any case.
    const size_t rounded = std::bit_ceil(std::max(size, kLeastPinnedBlock));
    if (rounded > kMostPinnedBytes - bytes_) {
      return {};
    }
    const c10::Storage block =
        allocate_storage(rounded, at::globalContext().getPinnedMemoryAllocator(type));
    bytes_ += rounded;
    blocks_.insert(std::ranges::upper_bound(blocks_, rounded, {}, &c10::Storage::nbytes), block);
    return block;
  }

 private:
  std::mutex mutex_;
  std::vector<c10::Storage> blocks_;  // The smallest first.
  size_t bytes_ = 0;
};

}  // namespace

c10::Storage staging_memory(size_t size, c10::DeviceType type) {
  const c10::Storage block = process_local<PinnedBlocks>().take(size, type);
  return block ? block : allocate_storage(size, c10::GetCPUAllocator());
}

bool Staging::take(Rank to, Message& message) {
  const uint64_t lane = message.header.lane;
  const auto is_ahead = [&](const Entry& entry) { return entry.to == to && entry.lane == lane; };
  const std::scoped_lock lock(mutex_);
  if (!message.fence && (lane == 0 || std::ranges::none_of(waiting_, is_ahead))) {
    return false;
  }
  if (!stopped_) {
    if (!thread_.joinable()) {
      thread_ = std::thread([this] { run(); });
    }
    waiting_.push_back({to, lane, std::move(message)});
    ++count_;
    changed_.notify_one();
  }
  return true;
}

void Staging::run() {
  c10::setThreadName("tensorcall-copy");
  std::unique_lock lock(mutex_);
  for (Deadline eager_until = Clock::now() + kTimeBeforeNaps; !stopped_;) {
    if (waiting_.empty()) {
      changed_.wait(lock);
      eager_until = Clock::now() + kTimeBeforeNaps;
    } else if (send_ready_messages(lock)) {
      eager_until = Clock::now() + kTimeBeforeNaps;
    } else if (Clock::now() >= eager_until) {
      changed_.wait_for(lock, kDeviceNap);
    }
  }
}

bool Staging::send_ready_messages(std::unique_lock<std::mutex>& lock) {
  bool sent_any = false;
  std::set<std::pair<Rank, uint64_t>> blocked_lanes;
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const auto entry = next;
    bool sent = false;
    if (entry->lane == 0 || !blocked_lanes.contains({entry->to, entry->lane})) {
      // The entry stays listed meanwhile, so that nothing overtakes it.
      lock.unlock();
      sent = send_if_ready(*entry);
      lock.lock();
    }
    ++next;
    if (sent) {
      waiting_.erase(entry);
      --count_;
      sent_any = true;
    } else {
      blocked_lanes.emplace(entry->to, entry->lane);
    }
  }
  return sent_any;
}

bool Staging::send_if_ready(Entry& entry) {
  Message& message = entry.message;
  try {
    if (!message.fence.passed()) {
      return false;
    }
    if (message.has_device_blobs() && !transport_.carries_from_device(entry.to, message)) {
      stage(entry.to, message);
    }
  } catch (const std::exception&) {
    on_failure_(entry.to, message, Failure::thrown(std::current_exception()).message);
  }
  transport_.send(entry.to, std::move(message));
  return true;
}

void Staging::stage(Rank to, Message& message) {
  const std::vector<c10::Device> devices = message.fence.devices();
  size_t bytes = 0;
  for (const Blob& blob : message.blobs) {
    bytes += blob.is_on_device() ? blob.size : 0;
  }
  Blob copy{staging_memory(bytes, devices.at(0).type())};
  // The copies block this thread, so they must not queue up behind the work of a default stream.
  const c10::MultiStreamGuard aside(side_streams(devices));
  for (Blob& blob : message.blobs) {
    if (blob.is_on_device()) {
      copy.size = blob.size;
      as_bytes(copy).copy_(as_bytes(blob));
      blob.storage = copy.storage;
      blob.offset = copy.offset;
      copy.offset += copy.size;
    }
  }
  staged_bytes_ += bytes;
  served_[to] = {};
}

void Staging::stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  changed_.notify_one();
  std::thread thread = std::move(thread_);
  lock.unlock();
  if (thread.joinable()) {
    thread.join();
  }
  lock.lock();
  waiting_.clear();
}

}  // namespace tensorcall::detail
