#include <algorithm>

#include <tensorcall/transport/link/incoming_bulk.h>

namespace tensorcall::detail {

IncomingBulk::IncomingBulk(Message message, size_t frame_bytes)
    : message_(std::move(message)), pieces_(bulk_of(message_)), stream_bytes_(frame_bytes) {}

std::span<char> IncomingBulk::room() {
  const BulkPiece& piece = pieces_[next_];
  if (piece.data != nullptr) {
    return {piece.data + filled_, piece.size - filled_};
  }
  waste_.resize(kMaxInlineTensorBytes);
  return {waste_.data(), std::min(waste_.size(), piece.size - filled_)};
}

void IncomingBulk::commit(size_t size) {
  stream_bytes_ += size;
  filled_ += size;
  if (filled_ == pieces_[next_].size) {
    ++next_;
    filled_ = 0;
  }
}

}  // namespace tensorcall::detail
