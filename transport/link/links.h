#pragma once

#include <map>
#include <memory>
#include <mutex>

#include <tensorcall/transport/connection/port.h>
#include <tensorcall/transport/heartbeat.h>
#include <tensorcall/transport/link/link.h>
#include <tensorcall/transport/peer_table.h>
#include <tensorcall/transport/rendezvous/addressing.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

/// A worker's control links, one for each peer that either side has had something to send to.
///
/// Any thread may send, `open`, and call what is const. All else happens on the poller's loop.
class Links final : private Link::Owner {
 public:
  /// What a link's connection says that it is for.
  static constexpr uint32_t kPurpose = 0;

  /// `receiver` must `drop` a peer that it hears is lost.
  Links(Poller& poller, Port& port, Transport::Receiver& receiver, const TransportConfig& config,
        std::string own_name, Rank own_rank);

  void add_peer(Rank peer, Contact contact) { routes_[peer].contact = std::move(contact); }
  /// Returns whether the message went through a ring.
  bool send(Rank to, const Message& message);
  /// Returns whether the link has taken a message that fits no frame. If not, it is left alone.
  bool send_bulk(Rank to, Message& message);
  /// Makes the link if there is none, so that the peer's heartbeat is watched.
  void open(Rank to) { link_to(to, /*dials=*/true); }
  LinkKind kind(Rank peer) const;

  void on_connection(std::shared_ptr<Connection> connection);
  /// See `Port::Config`. The connection may have been for any purpose.
  void on_dial_failed(Rank peer, const std::string& cause, bool is_final);
  /// Delivers what has already arrived from a peer.
  void drain(Rank peer);
  /// Closes the link to a peer, for good.
  void drop(Rank peer);
  /// Sends the messages that could wait.
  void flush();
  /// Checks the heartbeats, and returns when to call it again.
  Deadline on_tick();
  /// Call this only after the loop has stopped.
  void close();

 private:
  struct Route {
    Contact contact;
    Heartbeat heartbeat;
    std::atomic<LinkKind> kind = LinkKind::None;
    /// Why the last attempt to connect has failed, unless one has worked since.
    std::string trouble;

    std::mutex mutex;  // Guards the rest.
    std::shared_ptr<Link> link;
    bool dropped = false;
  };

  /// Makes the link if there is none. Returns null for a peer that has been dropped.
  std::shared_ptr<Link> link_to(Rank peer, bool dials);
  std::shared_ptr<Link> existing_link(Rank peer);
  std::string name_of_peer(Rank peer);
  void check_heartbeat(Rank peer);

  void on_link_open(Link& link) override;
  void on_link_message(Rank from, Message message) override;
  Message make_room_for(Manifest manifest) override;
  void on_link_bulk(Rank from) override;
  void on_link_broken(Rank peer, uint64_t generation) override;
  void on_link_failed(Rank peer, const std::string& cause) override;
  void on_ring_failed(Rank peer) override;

  Poller& poller_;
  Port& port_;
  Transport::Receiver& receiver_;
  const TransportConfig& config_;
  const std::string own_name_;
  const Rank own_rank_;
  bool reported_ring_failure_ = false;
  PeerTable<Route> routes_;
  /// Whoever depends on a peer in any way has a link to it, so only these are watched.
  std::map<Rank, std::shared_ptr<Link>> watched_;
};

}  // namespace tensorcall::detail
