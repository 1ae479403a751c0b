#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/base/time.h>
#include <tensorcall/transport/connection/connection.h>

namespace tensorcall::detail {

/// Writes a link's frames to one connection after another, and keeps them until the peer has
/// acknowledged them. A *position* counts the bytes of all frames since the link began.
///
/// A sender writes its own frame if nobody else is writing, and otherwise leaves it to go out with
/// the others. Any thread may send, and the link's loop does all else. `mutex_` guards the state.
class SocketWriter {
 public:
  /// This says whether `on_room` should be called once the socket is writable.
  using WatchWrites = std::function<void(const Descriptor& socket, bool wanted)>;

  explicit SocketWriter(WatchWrites watch_writes) : watch_writes_(std::move(watch_writes)) {}

  // None of these blocks: what cannot be written now is queued.
  void send(const Message& message);
  void send_frames(std::string_view frames);
  /// The message goes with the next one that is sent.
  void send_later(const Message& message);
  /// Sends what `send_later` has left.
  void flush() { send_frames({}); }
  /// Takes a message that fits no frame, and sends its bulk straight from its memory. Returns
  /// false, and leaves the message alone, if small ones would then have too much to wait behind.
  bool send_bulk(Message& message);

  /// Tells the peer over a new connection how much this side has received, and then waits for
  /// `resume`. The connection must live until `detach`.
  void attach(Connection& connection, uint64_t received);
  /// Goes on from the position that the peer has received up to.
  void resume(uint64_t position);
  /// The connection is not used once this returns.
  void detach();
  /// Frees the frames before this position.
  void acknowledge(uint64_t position);
  void on_room();
  /// Returns whether it has ended a connection because some bulk was no longer in memory.
  bool has_lost_memory() const { return has_lost_memory_; }

 private:
  enum class Output : uint8_t { Idle, Writing, Full, Detached };
  using Lock = std::unique_lock<std::mutex>;

  /// Some frames, or a piece of a message's bulk.
  struct Batch {
    std::string_view bytes() const { return message ? bulk : frames; }

    Bytes frames;
    std::string_view bulk = {};
    std::shared_ptr<const Message> message = nullptr;
  };
  /// Messages whose last holder may be a batch. They die after the lock is released.
  using Freed = std::vector<std::shared_ptr<const Message>>;

  /// Frees the first of the batches that end by this position, at most `count`. Returns how many.
  size_t free_batches(uint64_t position, size_t count, Freed& freed);
  /// Returns how many bytes the connection has taken.
  size_t write_or_shut_down(Connection& connection, std::span<const std::string_view> parts);
  /// Releases the lock.
  void flush(Lock& lock);

  const WatchWrites watch_writes_;
  std::atomic<bool> has_lost_memory_ = false;

  std::mutex mutex_;
  Connection* connection_ = nullptr;
  Output output_ = Output::Detached;
  Bytes queued_;
  /// The batches that have left the queue, from position `first_position_` on. The first `next_`
  /// have been written, and `written_` bytes of the one after.
  std::deque<Batch> batches_;
  uint64_t first_position_ = 0;
  uint64_t acknowledged_ = 0;
  size_t next_ = 0;
  size_t written_ = 0;
  /// How much of the batches is bulk.
  uint64_t bulk_bytes_ = 0;
  /// How many sends have come back to back, and when the last one ended.
  unsigned streak_ = 0;
  Clock::time_point last_send_;
};

}  // namespace tensorcall::detail
