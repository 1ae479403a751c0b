#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include <tensorcall/wire/message.h>

// A frame is a message without blobs in a stream of bytes: the body's length as 32 bits, the
// header, and the body.

namespace tensorcall::detail {

inline constexpr size_t kFramePrefixBytes = sizeof(uint32_t) + sizeof(Header);

/// The longest body that a frame may have.
inline constexpr size_t kMaxFrameBodyBytes = size_t{256} << 10U;

inline bool fits_frame(const Message& message) {
  return message.blobs.empty() && message.body.size() <= kMaxFrameBodyBytes;
}

using FramePrefix = std::array<char, kFramePrefixBytes>;

/// Returns the part of the frame that comes before the body.
FramePrefix frame_prefix(const Message& message);
void append_frame(Bytes& stream, const Message& message);

/// Cuts a stream into messages, however its bytes were split on the way.
class FrameParser {
 public:
  /// Returns room for the next bytes of the stream, which is never empty.
  std::span<char> space();
  /// Says how much of `space()` was filled.
  void commit(size_t size) { end_ += size; }
  /// Returns the next whole message, if any. A body over `max_body` is a ProtocolError.
  std::optional<Message> next(size_t max_body = kMaxFrameBodyBytes);
  /// Moves bytes that follow the last message and are no frame into `room`, and returns how many.
  size_t take(std::span<char> room);

 private:
  Bytes buffer_;
  size_t begin_ = 0;
  size_t end_ = 0;
};

}  // namespace tensorcall::detail
