#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>

#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// Memory for large tensors that are received or copied.
///
/// The first touch of a fresh page costs several times as much as the copy into it, so buffers are
/// backed by huge pages and come back here when their tensors die. Any thread may use the pool, and
/// a tensor may outlive it.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  /// Keeps at most `max_idle_bytes` that no tensor uses.
  explicit BufferPool(size_t max_idle_bytes) : max_idle_bytes_(max_idle_bytes) {}

  Blob allocate(size_t size);

  /// Replaces each blob whose memory anything else could still change by a copy.
  void snapshot(Message& message);

  size_t idle_bytes() const;

 private:
  struct Buffer;
  struct Free {
    void operator()(Buffer* buffer) const;
  };
  using BufferPtr = std::unique_ptr<Buffer, Free>;

  BufferPtr take_idle(size_t capacity);
  static void give_back(void* context);

  const size_t max_idle_bytes_;
  mutable std::mutex mutex_;
  std::deque<BufferPtr> idle_;  // Oldest first.
  size_t idle_bytes_ = 0;
};

}  // namespace tensorcall::detail
