#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/link_writer.h>
#include <tensorcall/wire/frame.h>

namespace tensorcall::detail {

bool LinkWriter::send(const Message& message) {
  if (!is_on_socket()) {
    Lock lock(mutex_);
    if (ring_ != nullptr) {
      const FramePrefix prefix = frame_prefix(message);
      if (is_ring_full_ || !ring_->write_whole({{prefix.data(), prefix.size()}, message.body})) {
        append_frame(queued_, message);
      }
      flush_to_ring(lock);
      return true;
    }
    if (!is_on_socket_) {
      append_frame(queued_, message);
      return false;
    }
  }
  socket_.send(message);
  return false;
}

void LinkWriter::open(Ring* ring) {
  Lock lock(mutex_);
  ring_ = ring;
  if (ring != nullptr) {
    flush_to_ring(lock);
  } else {
    socket_.send_frames(std::exchange(queued_, {}));
    is_on_socket_ = true;
  }
}

void LinkWriter::on_room() {
  if (Lock lock(mutex_); std::exchange(is_ring_full_, false)) {
    flush_to_ring(lock);
  }
}

void LinkWriter::wake_peer() {
  const FramePrefix frame = frame_prefix({make_header(ServiceId::Transport, ControlKind::Wake)});
  socket_.send_frames({frame.data(), frame.size()});
}

void LinkWriter::flush_to_ring(Lock& lock) {
  while (!is_ring_full_ && !(writing_.empty() && queued_.empty())) {
    if (writing_.empty()) {
      writing_.swap(queued_);
    }
    const size_t size = ring_->write_some(std::string_view(writing_).substr(written_));
    is_ring_full_ = size == 0;
    written_ += size;
    if (written_ == writing_.size()) {
      written_ = 0;
      writing_.clear();
      if (writing_.capacity() > 4 * kMaxFrameBodyBytes) {
        writing_.shrink_to_fit();
      }
    }
  }
  if (ring_->reader_needs_waking()) {
    lock.unlock();
    wake_peer();
  }
}

}  // namespace tensorcall::detail
