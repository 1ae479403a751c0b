#pragma once

#include <atomic>
#include <mutex>

#include <tensorcall/transport/link/ring.h>
#include <tensorcall/transport/link/socket_writer.h>

namespace tensorcall::detail {

/// The sending side of a link, which puts messages on its ring or passes them on to its socket.
///
/// Any thread may call any method. `mutex_` guards the state.
class LinkWriter {
 public:
  explicit LinkWriter(SocketWriter& socket) : socket_(socket) {}

  /// Never blocks: what does not fit is queued. Returns whether the link is open on a ring.
  bool send(const Message& message);
  /// Returns whether the link is open, and has no ring.
  bool is_on_socket() const { return is_on_socket_.load(std::memory_order_acquire); }
  /// Sends what `send` has held back, and all later messages, on the ring or, if null, the socket.
  void open(Ring* ring);

  /// Resumes writing, since the ring may have room again.
  void on_room();
  /// Makes the other side look at the ring.
  void wake_peer();

 private:
  using Lock = std::unique_lock<std::mutex>;

  void flush_to_ring(Lock& lock);

  SocketWriter& socket_;
  /// Once this is set, a sender needs no lock of this class.
  std::atomic<bool> is_on_socket_ = false;

  std::mutex mutex_;
  Ring* ring_ = nullptr;
  bool is_ring_full_ = false;
  Bytes queued_;
  Bytes writing_;
  size_t written_ = 0;
};

}  // namespace tensorcall::detail
