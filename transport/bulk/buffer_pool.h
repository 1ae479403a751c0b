#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>

#include <c10/util/FunctionRef.h>

#include <tensorcall/base/time.h>
#include <tensorcall/transport/bulk/shared_snapshot.h>

namespace tensorcall::detail {

/// Whether several workers on this host are to read one snapshot.
enum class Sharing : uint8_t { Private, Shared };

/// Memory for large tensors that are received or copied.
///
/// The first touch of a fresh page costs several times as much as the copy into it, so buffers are
/// backed by huge pages and come back here when their tensors die. Any thread may use the pool, and
/// a tensor may outlive it.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  /// Keeps at most `max_idle_bytes` that no tensor uses.
  explicit BufferPool(size_t max_idle_bytes) : max_idle_bytes_(max_idle_bytes) {}

  /// Throws std::bad_alloc only once it has given up its idle buffers.
  Blob allocate(size_t size);
  /// Runs a step that allocates elsewhere, and if there is no memory, again without idle buffers.
  void allocate_with(c10::function_ref<void()> step);
  void free_idle();
  /// Gives the buffers that have been idle for some seconds back to the system.
  void free_stale();

  /// Replaces each blob whose memory anything else could still change by a copy. A shared copy of
  /// 2 MiB or more is a SharedSnapshot, if one can be had.
  void snapshot(Message& message, Sharing sharing = Sharing::Private);
  /// Returns null unless the blob is the whole of such a copy.
  static const SharedSnapshot* shared_snapshot_of(const Blob& blob);

  size_t idle_bytes() const;

 private:
  struct Buffer;
  struct Free {
    void operator()(Buffer* buffer) const;
  };
  using BufferPtr = std::unique_ptr<Buffer, Free>;

  /// The result has no storage if the system refuses.
  Blob allocate_shared(size_t size);
  static Blob blob_over(BufferPtr buffer, size_t size);
  BufferPtr take_idle(size_t capacity, Sharing sharing);
  /// Frees idle buffers, the oldest first, for as long as `is_due` says so.
  void free_oldest(c10::function_ref<bool(const Buffer&)> is_due);
  static void give_back(void* context);

  const size_t max_idle_bytes_;
  mutable std::mutex mutex_;
  std::deque<BufferPtr> idle_;  // Oldest first.
  size_t idle_bytes_ = 0;
  /// The bytes that have gone back to malloc since it was last asked to give up its own.
  std::atomic<size_t> untrimmed_bytes_ = 0;
};

}  // namespace tensorcall::detail
