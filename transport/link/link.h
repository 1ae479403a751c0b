#pragma once

#include <memory>
#include <optional>
#include <string>

#include <tensorcall/transport/link/handshake.h>
#include <tensorcall/transport/link/link_writer.h>
#include <tensorcall/transport/link/poller.h>
#include <tensorcall/transport/path.h>
#include <tensorcall/wire/frame.h>

namespace tensorcall::detail {

/// A control link: one authenticated, framed connection.
///
/// After the handshake the dialer may offer a ring. If the acceptor can map it, frames go through
/// that, and the socket only wakes the other side and shows its death.
///
/// Any thread may `send`. All else happens on the poller's loop.
class Link final : private Poller::Watcher, private Poller::RingWatcher {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void on_link_open(Link& link) = 0;
    virtual void on_link_message(Rank from, Message message) = 0;
    virtual void on_link_failed(Link& link, const std::string& cause) = 0;
    virtual void on_ring_failed(Rank peer) = 0;
  };

  /// This side dials if a peer is given, and otherwise accepts.
  Link(Owner& owner, Poller& poller, const Credentials& credentials, std::optional<Rank> peer);

  /// Begins the handshake on a socket that is connected or connecting.
  void start(Descriptor socket, bool wants_ring);
  /// Messages wait until the link is open. Returns whether the message took the ring.
  bool send(const Message& message) { return writer_.send(message); }
  /// Delivers what has already arrived, as a last act before the link is closed.
  void drain();
  void on_tick();
  void close();

  std::optional<Rank> peer() const { return handshake_.peer(); }
  /// The result holds only once the link is open.
  LinkKind kind() const { return ring_ ? LinkKind::Ring : LinkKind::Socket; }

 private:
  enum class State : uint8_t { Handshake, Choosing, OnSocket, OnRing, Closed };

  void on_ready(bool readable, bool writable) override;
  int poll_ring() override;
  bool request_wakeup() override;

  /// Both return whether any bytes had arrived.
  bool receive_from_socket();
  bool receive_from_ring();
  void deliver_frames();
  void continue_handshake(Message message);
  void choose_carrier(Message message);
  void open();
  void watch_ring(bool wanted);

  Owner& owner_;
  Poller& poller_;
  const bool is_dialer_;
  bool wants_ring_ = false;
  State state_ = State::Handshake;
  Descriptor socket_;
  std::unique_ptr<Ring> ring_;
  bool ring_is_watched_ = false;
  bool ring_was_used_ = false;
  int delivered_ = 0;  // It counts the messages since the ring was last polled.
  Handshake handshake_;
  FrameParser parser_;
  LinkWriter writer_;
};

}  // namespace tensorcall::detail
