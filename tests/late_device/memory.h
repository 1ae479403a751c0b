// The devices' memory and pinned memory.
#pragma once

#include <cstddef>
#include <memory>
#include <set>

#include <c10/core/Allocator.h>

#include "late_device/streams.h"

namespace tensorcall::test::late {

/// One allocation. It is shared by its DataPtr and by the queued work that uses it, so work that
/// comes too late reads poison and never memory that has really been freed.
struct Block {
  Block(c10::Device place, std::size_t bytes);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  void poison() const;

  /// The CPU, for pinned memory.
  const c10::Device device;
  const std::size_t size;
  void* const data;

  // The streams' lock guards the rest.
  bool freed = false;
  Positions last_uses;
  /// The streams that reuse waits for: the owner and those recorded.
  std::set<QueueId> keepers;
  /// The streams whose remaining work finds the block reused.
  std::set<QueueId> lost_to;
};

/// The block that `pointer` points into, or null for pageable memory.
std::shared_ptr<Block> block_at(const void* pointer);

/// Does nothing for memory that `pointer` does not own, as CUDA's allocator does.
void record_use(const c10::DataPtr& pointer, c10::Stream stream);

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();

}  // namespace tensorcall::test::late
