#include <algorithm>
#include <set>
#include <utility>

#include <ATen/Context.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/thread_name.h>

#include <tensorcall/transport/staging.h>
#include <tensorcall/transport/time.h>
#include <tensorcall/wire/dense_tensor.h>
#include <tensorcall/wire/error.h>

namespace tensorcall::detail {
namespace {

constexpr Duration kShortestPause{5};
constexpr Duration kLongestPause{500};

at::Tensor as_bytes(const Blob& blob) {
  return tensor_over(blob, c10::kByte, {static_cast<int64_t>(blob.size)}, {1});
}

}  // namespace

Blob allocate_pinned(size_t size, c10::DeviceType type) {
  return {c10::Storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(size),
                       at::globalContext().getPinnedMemoryAllocator(type)),
          0, size};
}

void Staging::stage(Rank to, Message& message) {
  if (const std::scoped_lock lock(mutex_); !thread_.joinable() && !stopped_) {
    thread_ = std::thread([this] { run(); });
  }
  const std::vector<c10::Device> devices = message.fence.devices();
  const c10::MultiStreamGuard aside(side_streams(devices));
  message.fence.wait();
  for (Blob& blob : message.blobs) {
    if (blob.is_on_device()) {
      Blob copy = allocate_pinned(blob.size, blob.storage.device_type());
      as_bytes(copy).copy_(as_bytes(blob), /*non_blocking=*/true);
      blob.storage = std::move(copy.storage);
      blob.offset = 0;
      staged_bytes_ += blob.size;
    }
  }
  message.fence = Fence(devices);
  served_[to] = {};
}

bool Staging::take(Rank to, Message& message) {
  const uint64_t lane = message.header.lane;
  // A device's channel waits for the fence itself.
  const bool is_staged = message.fence && !message.has_device_blobs();
  const auto is_ahead = [&](const Entry& entry) { return entry.to == to && entry.lane == lane; };
  const std::scoped_lock lock(mutex_);
  if (!is_staged && (lane == 0 || std::ranges::none_of(waiting_, is_ahead))) {
    return false;
  }
  if (!stopped_) {
    waiting_.push_back({to, lane, std::move(message)});
    ++count_;
    changed_.notify_one();
  }
  return true;
}

void Staging::run() {
  c10::setThreadName("tensorcall-copy");
  std::unique_lock lock(mutex_);
  for (Duration pause = kShortestPause; !stopped_;) {
    if (waiting_.empty()) {
      changed_.wait(lock);
      pause = kShortestPause;
    } else if (send_ready_messages(lock)) {
      pause = kShortestPause;
    } else {
      changed_.wait_for(lock, pause);
      pause = std::min(2 * pause, kLongestPause);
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
    if (!message.has_device_blobs() && !message.fence.passed()) {
      return false;
    }
  } catch (const std::exception&) {
    on_failure_(entry.to, message, Failure::thrown(std::current_exception()).message);
  }
  transport_.send(entry.to, std::move(message));
  return true;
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
