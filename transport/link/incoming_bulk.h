#pragma once

#include <span>
#include <vector>

#include <tensorcall/transport/bulk/manifest.h>

namespace tensorcall::detail {

/// A message whose bulk is arriving in a stream of bytes. One thread at a time may use it.
class IncomingBulk {
 public:
  /// The message is one from `make_room`. `frame_bytes` is the size of the frame that announced it.
  IncomingBulk(Message message, size_t frame_bytes);
  IncomingBulk(const IncomingBulk&) = delete;
  IncomingBulk& operator=(const IncomingBulk&) = delete;

  bool is_whole() const { return next_ == pieces_.size(); }
  /// Returns where the next bytes go, unless the message is whole.
  std::span<char> room();
  /// Says how much of `room()` was filled.
  void commit(size_t size);

  /// Returns how much of the stream it has taken, with its frame.
  uint64_t stream_bytes() const { return stream_bytes_; }
  Message take() && { return std::move(message_); }

 private:
  Message message_;
  const std::vector<BulkPiece> pieces_;
  size_t next_ = 0;
  size_t filled_ = 0;
  uint64_t stream_bytes_;
  /// What a refused message has no room for is read into this.
  Bytes waste_;
};

}  // namespace tensorcall::detail
