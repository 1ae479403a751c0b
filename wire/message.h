#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <c10/core/Storage.h>

#include <tensorcall/wire/fence.h>

namespace tensorcall::detail {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

/// Workers of two versions refuse each other.
inline constexpr uint32_t kWireVersion = 6;

/// The number by which the library knows a worker. In a fixed group it is the worker's rank. In a
/// dynamic group a member gets a new number each time it joins, whatever rank its users see.
using Rank = int32_t;
inline constexpr unsigned kRankBits = 20;
inline constexpr Rank kMaxRanks = 1U << kRankBits;

using Bytes = std::string;

/// Tensors up to this size are copied into the message's body. Larger ones travel as blobs.
inline constexpr size_t kMaxInlineTensorBytes = size_t{64} << 10U;

/// The memory of a large tensor or a device's, which a transport moves without copying it into the
/// body.
struct Blob {
  c10::Storage storage;
  size_t offset = 0;
  size_t size = 0;
  /// The receiver's device for the blob. It is unset if the blob goes from CPU to CPU.
  std::optional<c10::Device> target = {};
  /// Whether the sender's program may still change the memory. A copy that was made for the message
  /// cannot change, and neither can memory that the program has lent to a call.
  bool may_change = true;
  /// Whether it is such lent memory.
  bool is_lent = false;

  /// Returns a blob that owns this memory of the CPU's. A tensor over it can be resized.
  static Blob over(c10::DataPtr memory, size_t size) {
    return {{c10::Storage::use_byte_size_t(), size, std::move(memory), c10::GetAllocator(c10::kCPU),
             /*resizable=*/true},
            0,
            size};
  }

  bool is_on_device() const { return storage.device_type() != c10::kCPU; }
  char* data() const { return static_cast<char*>(const_cast<void*>(storage.data())) + offset; }
};

/// A call whose tensors are sent without a copy ends with a blob of this size. See BorrowedMemory.
inline constexpr size_t kIntactFlagBytes = sizeof(uint64_t);

/// The services that exchange messages. Each numbers its own kinds of message.
enum class ServiceId : uint8_t {
  Transport,
  Client,
  Server,
  Notices,
  Stop,
  Gather,
  Credits,
  Cancellations,
  Group,
  RRef,
  Autograd,
  Clocks,
  Names
};
inline constexpr size_t kServiceCount = static_cast<size_t>(ServiceId::Names) + 1;

/// The services that attach to messages are those from the first of these to the second.
inline constexpr size_t kFirstAttachingService = static_cast<size_t>(ServiceId::RRef);
inline constexpr size_t kLastAttachingService = static_cast<size_t>(ServiceId::Autograd);

/// The flow-control window that a message counts against while it is queued.
enum class Window : uint8_t { None, SmallCalls, LargeCalls, Replies };

struct Header {
  ServiceId service = ServiceId::Transport;
  uint8_t kind = 0;
  Window window = Window::None;
  /// The size of that window on the sender is at least 2 to this power.
  uint8_t window_bits = 0;
  /// The body ends with this many bytes of attachments.
  uint32_t trailer_size = 0;
  /// The id pairs a reply with its request.
  uint64_t id = 0;
  /// Messages to one peer that share a lane other than 0 arrive in the order they were sent.
  uint64_t lane = 0;
};
static_assert(sizeof(Header) == 24, "a header is sent as it lies in memory");

/// Why a receiver has not taken a message's bulk.
enum class Refusal : uint8_t { None, OverLimit, OutOfMemory };

struct Message {
  Header header;
  Bytes body = {};
  std::vector<Blob> blobs = {};
  /// The blobs are ready once this fence has passed. It is empty unless a device fills them.
  Fence fence = {};
  /// Only the sending transport reads this. It says that the receiver may not know the sender yet.
  bool precedes_introduction = false;
  /// The sending transport may hold it back for a moment, so that it shares a write with the next.
  bool can_wait = false;
  /// A message that was refused arrives all the same, so that its call can fail. Its blobs have no
  /// memory, and of a large body only the start and the attachments are there.
  Refusal refusal = Refusal::None;
  uint64_t skipped_body_bytes = 0;

  bool has_device_blobs() const { return std::ranges::any_of(blobs, &Blob::is_on_device); }

  /// The storages of the blobs that are on a device.
  std::vector<c10::Storage> device_storages() const {
    std::vector<c10::Storage> storages;
    for (const Blob& blob : blobs) {
      if (blob.is_on_device()) {
        storages.push_back(blob.storage);
      }
    }
    return storages;
  }

  uint64_t total_bytes() const {
    uint64_t total = body.size() + skipped_body_bytes;
    for (const Blob& blob : blobs) {
      total += blob.size;
    }
    return total;
  }
};

}  // namespace tensorcall::detail
