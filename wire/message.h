#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <c10/core/Storage.h>

namespace tensorcall::detail {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

using Rank = int32_t;
using Bytes = std::string;

/// Tensors up to this size are copied into the message's body. Larger ones travel as blobs.
inline constexpr size_t kMaxInlineTensorBytes = size_t{64} << 10U;

/// The memory of a large tensor, which a transport moves without copying it into the body.
struct Blob {
  c10::Storage storage;
  size_t offset = 0;
  size_t size = 0;

  char* data() const { return static_cast<char*>(const_cast<void*>(storage.data())) + offset; }
};

/// The services that exchange messages. Each numbers its own kinds of message.
enum class ServiceId : uint8_t { Transport, Caller, Callee, Notices, Stop, Gather, RRef, Autograd };
inline constexpr size_t kServiceCount = 8;

struct Header {
  ServiceId service = ServiceId::Transport;
  uint8_t kind = 0;
  uint16_t reserved = 0;
  /// The body ends with this many bytes of attachments.
  uint32_t trailer_size = 0;
  /// Pairs a reply with its request.
  uint64_t id = 0;
  /// Messages to one peer that share a lane other than 0 arrive in the order they were sent.
  uint64_t lane = 0;
};
static_assert(sizeof(Header) == 24, "a header is sent as it lies in memory");

struct Message {
  Header header;
  Bytes body = {};
  std::vector<Blob> blobs = {};

  uint64_t total_bytes() const {
    uint64_t total = body.size();
    for (const Blob& blob : blobs) {
      total += blob.size;
    }
    return total;
  }
};

}  // namespace tensorcall::detail
