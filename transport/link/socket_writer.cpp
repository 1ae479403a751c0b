#include <algorithm>
#include <array>
#include <system_error>
#include <thread>

#include <tensorcall/transport/bulk/manifest.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/socket_writer.h>
#include <tensorcall/wire/frame.h>

namespace tensorcall::detail {
namespace {

// No round trip over a socket fits into this gap, so sends that are closer are part of a burst.
constexpr std::chrono::microseconds kBurstGap{4};
// A call and the few messages that go with it do not count as a burst.
constexpr unsigned kShortestBurst = 4;
constexpr size_t kBatchesPerWrite = 16;
// The manifest of this many fits a frame.
constexpr size_t kMostBlobsOnLink = 1024;

}  // namespace

size_t SocketWriter::write_or_shut_down(Connection& connection,
                                        std::span<const std::string_view> parts) {
  try {
    return connection.write(parts);
  } catch (const std::system_error&) {
    has_lost_memory_ = true;
  } catch (const ConnectionBroken&) {  // NOLINT(bugprone-empty-catch): it is dealt with below.
  }
  // The reading side reports the failure, after what the peer still managed to send.
  connection.shut_down();
  return 0;
}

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

bool SocketWriter::send_bulk(Message& message) {
  Lock lock(mutex_);
  const uint64_t bytes = bulk_bytes_of(message);
  if (bulk_bytes_ + bytes > kMostPromptBulkBytes || message.blobs.size() > kMostBlobsOnLink) {
    return false;
  }
  const auto held = std::make_shared<Message>(std::move(message));
  const std::vector<BulkPiece> pieces = bulk_of(*held);
  Batch announcement{queued_};
  append_frame(announcement.frames, control_message(ControlKind::Bulk, take_manifest(*held)));
  // If memory runs out, no announcement may be left without its bulk.
  batches_.resize(batches_.size() + 1 + pieces.size());
  auto batch = batches_.end() - std::ssize(pieces) - 1;
  *batch = std::move(announcement);
  for (const BulkPiece& piece : pieces) {
    *++batch = {{}, {piece.data, piece.size}, held};
  }
  queued_.clear();
  bulk_bytes_ += bytes;
  flush(lock);
  return true;
}

void SocketWriter::attach(Connection& connection, uint64_t received) {
  const Lock lock(mutex_);
  connection_ = &connection;
  const FramePrefix frame =
      frame_prefix({make_header(ServiceId::Transport, ControlKind::Resume, received)});
  // A fresh socket always has room for this.
  if (const std::string_view bytes(frame.data(), frame.size());
      write_or_shut_down(connection, {&bytes, 1}) != frame.size() || !connection.is_flushed()) {
    connection.shut_down();
  }
}

void SocketWriter::resume(uint64_t position) {
  Freed freed;
  Lock lock(mutex_);
  free_batches(position, batches_.size(), freed);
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
  Freed freed;
  const Lock lock(mutex_);
  acknowledged_ = position;
  next_ -= free_batches(position, next_, freed);
}

size_t SocketWriter::free_batches(uint64_t position, size_t count, Freed& freed) {
  size_t done = 0;
  for (; done < count && first_position_ + batches_.front().bytes().size() <= position; ++done) {
    Batch& batch = batches_.front();
    if (batch.message) {
      freed.push_back(batch.message);
    }
    first_position_ += batch.bytes().size();
    bulk_bytes_ -= batch.bulk.size();
    batches_.pop_front();
  }
  return done;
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
  Freed freed;
  while (output_ == Output::Idle) {
    if (next_ == batches_.size() && !queued_.empty()) {
      batches_.emplace_back().frames.swap(queued_);
    }
    std::array<std::string_view, kBatchesPerWrite> parts;
    const size_t count = std::min(batches_.size() - next_, parts.size());
    for (size_t index = 0; index < count; ++index) {
      parts[index] = batches_[next_ + index].bytes().substr(index == 0 ? written_ : 0);
    }
    Connection& connection = *connection_;
    if (count == 0 && connection.is_flushed()) {
      break;
    }
    output_ = Output::Writing;
    lock.unlock();
    const size_t size = write_or_shut_down(connection, std::span(parts).first(count));
    lock.lock();
    for (written_ += size; written_ != 0 && written_ >= batches_[next_].bytes().size();) {
      written_ -= batches_[next_++].bytes().size();
    }
    if (connection_ == nullptr) {
      output_ = Output::Detached;
    } else if (connection.is_flushed() && (size != 0 || count == 0)) {
      output_ = Output::Idle;
    } else {
      output_ = Output::Full;
      watch_writes_(connection.socket(), true);
    }
    // The acknowledgment of a write can come before the write has returned.
    next_ -= free_batches(acknowledged_, next_, freed);
  }
  last_send_ = Clock::now();
  lock.unlock();
}

}  // namespace tensorcall::detail
