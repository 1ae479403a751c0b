#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include <tensorcall/transport/link/incoming_bulk.h>
#include <tensorcall/transport/link/link_writer.h>
#include <tensorcall/transport/link/poller.h>
#include <tensorcall/transport/path.h>
#include <tensorcall/wire/frame.h>

namespace tensorcall::detail {

/// A control link: a stream of frames to and from one peer, which outlives the connections that
/// carry it. On each new one both sides say how much they have, and the other goes on from there.
///
/// The lower rank may first offer a ring. If the other can map it, messages go through that, and
/// the socket only wakes the other side and shows its death.
///
/// A link without a ring also carries a little bulk, each message's right behind its manifest.
///
/// Any thread may send and `flush`. All else happens on the poller's loop.
class Link final : private Poller::Watcher, private Poller::RingWatcher {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void on_link_open(Link& link) = 0;
    virtual void on_link_message(Rank from, Message message) = 0;
    /// Some bulk has arrived, which shows that the peer lives.
    virtual void on_link_bulk(Rank from) = 0;
    /// Does what `make_room` does, for a message whose bulk follows on the link.
    virtual Message make_room_for(Manifest manifest) = 0;
    /// The connection of this generation has broken, and the link waits for another.
    virtual void on_link_broken(Rank peer, uint64_t generation) = 0;
    /// The peer has broken the protocol, so the link cannot go on.
    virtual void on_link_failed(Rank peer, const std::string& cause) = 0;
    virtual void on_ring_failed(Rank peer) = 0;
  };

  Link(Owner& owner, Poller& poller, Rank self, Rank peer);

  /// Goes on over this connection, in place of any other.
  void attach(std::shared_ptr<Connection> connection);
  /// Messages wait until the link is open. Returns whether the message took the ring.
  bool send(const Message& message);
  /// Returns whether the link has taken a message that fits no frame. If not, it is left alone.
  bool send_bulk(Message& message);
  /// Sends the messages that could wait.
  void flush();
  /// Delivers what has already arrived, as a last act before the link is closed.
  void drain();
  void on_tick();
  void close();

  Rank peer() const { return peer_; }
  /// The result holds only once the link is open.
  LinkKind kind() const { return ring_ ? LinkKind::Ring : LinkKind::Socket; }

 private:
  enum class State : uint8_t { New, Choosing, OnSocket, OnRing, Closed };

  void on_ready(bool readable, bool writable) override;
  int poll_ring(Poller::Helping helping) override;
  bool request_wakeup() override;

  /// Both return whether any bytes had arrived.
  bool receive_from_socket();
  bool receive_from_ring(size_t most_bytes = SIZE_MAX);
  bool is_inside_bulk() const { return incoming_ && is_resumed_; }
  /// Takes the next frame or the rest of the bulk from the parser. Returns whether it was there.
  bool take_from_parser();
  void on_socket_frame(Message message);
  void acknowledge();
  void offer_ring();
  void choose_carrier(Message message);
  void open();
  void detach();
  void watch_ring(bool wanted);

  Owner& owner_;
  Poller& poller_;
  const Rank peer_;
  const bool offers_ring_;
  State state_ = State::New;

  std::shared_ptr<Connection> connection_;
  bool is_resumed_ = false;
  FrameParser socket_parser_;
  std::optional<IncomingBulk> incoming_;
  /// The bytes of the whole messages that sockets have brought, and how many the peer knows of.
  uint64_t received_ = 0;
  uint64_t reported_ = 0;
  bool had_burst_ = false;

  std::unique_ptr<Ring> ring_;
  FrameParser ring_parser_;
  bool ring_is_watched_ = false;
  bool ring_was_used_ = false;
  int delivered_ = 0;  // It counts the messages since the ring was last polled.

  std::atomic<bool> has_waiting_messages_ = false;
  SocketWriter socket_writer_;
  LinkWriter writer_{socket_writer_};
};

}  // namespace tensorcall::detail
