#pragma once

#include <functional>
#include <mutex>

#include <tensorcall/base/time.h>
#include <tensorcall/transport/link/ring.h>
#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// The sending side of a link. A sender writes its own frame if nobody else is writing, and
/// otherwise leaves it to go out with the others.
///
/// Any thread may call any method. `mutex_` guards the state.
class LinkWriter {
 public:
  /// `watch_writes` says whether `on_room` should be called once the socket is writable.
  LinkWriter(const Descriptor& socket, std::function<void(bool)> watch_writes)
      : socket_(socket), watch_writes_(std::move(watch_writes)) {}

  /// Never blocks: what does not fit is queued. Returns whether the link is open on a ring.
  bool send(const Message& message);
  /// Sends one of the few small frames that open a link. A fresh socket always has room for them.
  void send_before_open(const Message& message);
  /// Sends what `send` has held back, and all later messages, on the ring or, if null, the socket.
  void open(Ring* ring);
  void close();

  /// Writes nothing until `on_room`.
  void wait_for_socket();
  /// Resumes writing, since the socket or the ring may have room again.
  void on_room();
  /// Makes the other side look at the ring.
  void wake_peer() const;

 private:
  enum class Output : uint8_t { Idle, Writing, Full };
  using Lock = std::unique_lock<std::mutex>;

  void send_on_socket(Lock& lock);
  void flush(Lock& lock);
  void flush_to_socket(Lock& lock);
  void flush_to_ring(Lock& lock);
  /// Returns whether the socket took any bytes.
  bool write_to_socket();
  void note_written(size_t size);

  const Descriptor& socket_;
  const std::function<void(bool)> watch_writes_;

  std::mutex mutex_;
  Ring* ring_ = nullptr;
  bool open_ = false;
  bool closed_ = false;
  Output output_ = Output::Idle;
  Bytes held_;
  Bytes queued_;
  /// How many sends have come back to back, and when the last one ended.
  unsigned streak_ = 0;
  Clock::time_point last_send_;

  // While `output_` is Writing, these belong to the thread that set it.
  Bytes writing_;
  size_t written_ = 0;
};

}  // namespace tensorcall::detail
