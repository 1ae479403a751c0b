#include <cerrno>
#include <sys/socket.h>

#include <tensorcall/transport/link/link_writer.h>
#include <tensorcall/wire/frame.h>

namespace tensorcall::detail {
namespace {

// No round trip over a socket fits into this gap, so sends that are closer are part of a burst.
constexpr std::chrono::microseconds kBurstGap{4};
// A call and the few messages that go with it do not count as a burst.
constexpr unsigned kShortestBurst = 4;

}  // namespace

bool LinkWriter::send(const Message& message) {
  Lock lock(mutex_);
  const bool on_ring = ring_ != nullptr;
  if (closed_) {
    return on_ring;
  }
  if (!open_) {
    append_frame(held_, message);
  } else if (!on_ring) {
    append_frame(queued_, message);
    send_on_socket(lock);
  } else {
    const FramePrefix prefix = frame_prefix(message);
    if (output_ != Output::Idle ||
        !ring_->write_whole({{prefix.data(), prefix.size()}, message.body})) {
      append_frame(queued_, message);
    }
    flush_to_ring(lock);
  }
  return on_ring;
}

// A write to a socket costs several times what the rest of a call does. So in a burst the writing
// is left to the loop, and all that is sent until the loop gets to it leaves together.
void LinkWriter::send_on_socket(Lock& lock) {
  streak_ = Clock::now() - last_send_ < kBurstGap ? streak_ + 1 : 0;
  if (streak_ >= kShortestBurst && output_ == Output::Idle) {
    output_ = Output::Full;
    watch_writes_(true);
  }
  flush_to_socket(lock);
  last_send_ = Clock::now();
}

void LinkWriter::send_before_open(const Message& message) {
  Lock lock(mutex_);
  append_frame(queued_, message);
  flush_to_socket(lock);
}

void LinkWriter::open(Ring* ring) {
  Lock lock(mutex_);
  open_ = true;
  ring_ = ring;
  queued_ += std::exchange(held_, {});
  flush(lock);
}

void LinkWriter::close() {
  const Lock lock(mutex_);
  closed_ = true;
}

void LinkWriter::wait_for_socket() {
  const Lock lock(mutex_);
  output_ = Output::Full;
  watch_writes_(true);
}

void LinkWriter::on_room() {
  Lock lock(mutex_);
  if (output_ == Output::Full && !closed_) {
    output_ = Output::Idle;
    watch_writes_(false);
    flush(lock);
  }
}

void LinkWriter::wake_peer() const {
  // If this fails, either other such bytes are waiting or the reading side will report why.
  ::send(socket_.get(), "", 1, MSG_NOSIGNAL);
}

void LinkWriter::flush(Lock& lock) {
  ring_ != nullptr ? flush_to_ring(lock) : flush_to_socket(lock);
}

void LinkWriter::flush_to_socket(Lock& lock) {
  while (output_ == Output::Idle && !closed_ && !(writing_.empty() && queued_.empty())) {
    if (writing_.empty()) {
      writing_.swap(queued_);
    }
    output_ = Output::Writing;
    lock.unlock();
    const bool has_room = write_to_socket();
    lock.lock();
    output_ = has_room ? Output::Idle : Output::Full;
    if (!has_room) {
      watch_writes_(true);
    }
  }
}

void LinkWriter::flush_to_ring(Lock& lock) {
  while (output_ == Output::Idle && !(writing_.empty() && queued_.empty())) {
    if (writing_.empty()) {
      writing_.swap(queued_);
    }
    const size_t size = ring_->write_some(std::string_view(writing_).substr(written_));
    note_written(size);
    output_ = size != 0 ? Output::Idle : Output::Full;
  }
  if (ring_->reader_needs_waking()) {
    lock.unlock();
    wake_peer();
  }
}

bool LinkWriter::write_to_socket() {
  const ssize_t size =
      ::send(socket_.get(), writing_.data() + written_, writing_.size() - written_, MSG_NOSIGNAL);
  if (size < 0) {
    if (errno != EAGAIN && errno != EINTR) {
      // The reading side reports the failure, after what the peer still managed to send.
      ::shutdown(socket_.get(), SHUT_RDWR);
    }
    return false;
  }
  note_written(static_cast<size_t>(size));
  return true;
}

void LinkWriter::note_written(size_t size) {
  written_ += size;
  if (written_ == writing_.size()) {
    written_ = 0;
    writing_.clear();
    if (writing_.capacity() > 4 * kMaxFrameBodyBytes) {
      writing_.shrink_to_fit();
    }
  }
}

}  // namespace tensorcall::detail
