#include <algorithm>
#include <cstring>

#include <tensorcall/base/error.h>
#include <tensorcall/wire/frame.h>

namespace tensorcall::detail {

FramePrefix frame_prefix(const Message& message) {
  const auto size = static_cast<uint32_t>(message.body.size());
  FramePrefix prefix{};
  std::memcpy(prefix.data(), &size, sizeof size);
  std::memcpy(prefix.data() + sizeof size, &message.header, sizeof message.header);
  return prefix;
}

void append_frame(Bytes& stream, const Message& message) {
  // If memory runs out, no prefix may be left without its body.
  if (const size_t size = stream.size() + kFramePrefixBytes + message.body.size();
      size > stream.capacity()) {
    stream.reserve(std::max(size, 2 * stream.size()));
  }
  stream.append(frame_prefix(message).data(), kFramePrefixBytes);
  stream.append(message.body);
}

std::span<char> FrameParser::space() {
  // The buffer starts small, so that an idle or unknown peer costs little, and doubles while the
  // stream keeps filling it.
  constexpr size_t kSmallest = size_t{4} << 10U;
  const bool was_filled = end_ == buffer_.size();
  if (begin_ != 0) {
    std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
    end_ -= begin_;
    begin_ = 0;
  }
  if (end_ == buffer_.size() || (was_filled && buffer_.size() < kMaxFrameBodyBytes)) {
    buffer_.resize(std::max(kSmallest, 2 * buffer_.size()));
  }
  return {buffer_.data() + end_, buffer_.size() - end_};
}

size_t FrameParser::take(std::span<char> room) {
  const size_t size =
      std::string_view(buffer_.data() + begin_, end_ - begin_).copy(room.data(), room.size());
  begin_ += size;
  if (begin_ == end_) {
    begin_ = end_ = 0;  // These bytes are no reason for the buffer to grow.
  }
  return size;
}

std::optional<Message> FrameParser::next(size_t max_body) {
  const size_t available = end_ - begin_;
  const char* frame = buffer_.data() + begin_;
  uint32_t size = 0;
  if (available < sizeof size) {
    return std::nullopt;
  }
  std::memcpy(&size, frame, sizeof size);
  if (size > max_body) {
    throw ProtocolError("bad message: a frame claims " + std::to_string(size) + " bytes");
  }
  if (available < kFramePrefixBytes + size) {
    return std::nullopt;
  }
  Message message;
  std::memcpy(&message.header, frame + sizeof size, sizeof message.header);
  message.body.assign(frame + kFramePrefixBytes, size);
  begin_ += kFramePrefixBytes + size;
  return message;
}

}  // namespace tensorcall::detail
