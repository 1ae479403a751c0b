#include <thread>

#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/socket_writer.h>
#include <tensorcall/wire/frame.h>

namespace tensorcall::detail {
namespace {

// No round trip over a socket fits into this gap, so sends that are closer are part of a burst.
constexpr std::chrono::microseconds kBurstGap{4};
// A call and the few messages that go with it do not count as a burst.
constexpr unsigned kShortestBurst = 4;

/// Returns how many bytes the connection has taken.
size_t write_or_shut_down(Connection& connection, std::string_view bytes) {
  try {
    return connection.write(bytes);
  } catch (const ConnectionBroken&) {
    // The reading side reports the failure, after what the peer still managed to send.
    connection.shut_down();
    return 0;
  }
}

}  // namespace

// A write to a socket costs several times what the rest of a call does. So in a burst the writing
// is left to the loop, and all that is sent until the loop gets to it leaves together.
void SocketWriter::send(const Message& message) {
  Lock lock(mutex_);
  append_frame(queued_, message);
  streak_ = Clock::now() - last_send_ < kBurstGap ? streak_ + 1 : 0;
  if (streak_ >= kShortestBurst && output_ == Output::Idle) {
    output_ = Output::Full;
    watch_writes_(connection_->socket(), true);
  }
  flush(lock);
  last_send_ = Clock::now();
}

void SocketWriter::send_frames(std::string_view frames) {
  Lock lock(mutex_);
  queued_ += frames;
  flush(lock);
}

void SocketWriter::send_later(const Message& message) {
  const Lock lock(mutex_);
  append_frame(queued_, message);
}

void SocketWriter::attach(Connection& connection, uint64_t received) {
  const Lock lock(mutex_);
  connection_ = &connection;
  const FramePrefix frame =
      frame_prefix({make_header(ServiceId::Transport, ControlKind::Resume, received)});
  // A fresh socket always has room for this.
  if (write_or_shut_down(connection, {frame.data(), frame.size()}) != frame.size() ||
      !connection.is_flushed()) {
    connection.shut_down();
  }
}

void SocketWriter::resume(uint64_t position) {
  Lock lock(mutex_);
  while (!batches_.empty() && first_position_ + batches_.front().size() <= position) {
    first_position_ += batches_.front().size();
    batches_.pop_front();
  }
  if (position < first_position_ || (batches_.empty() && position != first_position_)) {
    Reader::fail("it resumes from where nothing was sent");
  }
  next_ = 0;
  written_ = position - first_position_;
  output_ = Output::Idle;
  flush(lock);
}

void SocketWriter::detach() {
  Lock lock(mutex_);
  connection_ = nullptr;
  while (output_ == Output::Writing) {  // That is one system call, which does not block.
    lock.unlock();
    std::this_thread::yield();
    lock.lock();
  }
  output_ = Output::Detached;
}

void SocketWriter::acknowledge(uint64_t position) {
  const Lock lock(mutex_);
  for (; next_ != 0 && first_position_ + batches_.front().size() <= position; --next_) {
    first_position_ += batches_.front().size();
    batches_.pop_front();
  }
}

void SocketWriter::on_room() {
  Lock lock(mutex_);
  if (output_ == Output::Full) {
    output_ = Output::Idle;
    watch_writes_(connection_->socket(), false);
    flush(lock);
  }
}

void SocketWriter::flush(Lock& lock) {
  while (output_ == Output::Idle) {
    if (next_ == batches_.size() && !queued_.empty()) {
      batches_.push_back(std::exchange(queued_, {}));
    }
    const std::string_view rest =
        next_ == batches_.size() ? "" : std::string_view(batches_[next_]).substr(written_);
    Connection& connection = *connection_;
    if (rest.empty() && connection.is_flushed()) {
      return;
    }
    output_ = Output::Writing;
    lock.unlock();
    const size_t size = write_or_shut_down(connection, rest);
    lock.lock();
    written_ += size;
    if (size != 0 && size == rest.size()) {
      ++next_;
      written_ = 0;
    }
    if (connection_ == nullptr) {
      output_ = Output::Detached;
    } else if (connection.is_flushed() && (size != 0 || rest.empty())) {
      output_ = Output::Idle;
    } else {
      output_ = Output::Full;
      watch_writes_(connection.socket(), true);
    }
  }
}

}  // namespace tensorcall::detail
