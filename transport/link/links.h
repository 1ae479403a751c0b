#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include <tensorcall/transport/heartbeat.h>
#include <tensorcall/transport/link/link.h>
#include <tensorcall/transport/peer_table.h>
#include <tensorcall/transport/rendezvous/addressing.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

/// A worker's control links, made on first use, and the listener that takes its peers' own.
///
/// Two workers that dial each other at once get two links. Each reads both and keeps sending on the
/// one that it had first, which needs no tie-break and keeps its messages in order.
///
/// Any thread may `send`, and ask for a `kind`. All else happens on the poller's loop.
class Links final : private Link::Owner, private Poller::Watcher {
 public:
  /// `receiver` hears of every failed link, so possibly twice of one peer.
  Links(Poller& poller, Transport::Receiver& receiver, const TransportConfig& config,
        std::string own_name, Credentials credentials, Descriptor listener);

  /// `nearby` says whether the peer seems to be on this host, so that a ring is worth a try.
  void add_peer(Rank peer, Contact contact, bool nearby);
  /// Returns whether the message went through a ring.
  bool send(Rank to, const Message& message);
  LinkKind kind(Rank peer) const;
  /// Delivers what has already arrived from a peer. Its last messages may be on any link.
  void drain(Rank peer);
  /// Closes the links to a peer, for good.
  void drop(Rank peer);
  /// The owner calls this at the interval of the heartbeats.
  void on_tick();
  /// Call this only after the loop has stopped.
  void close();

 private:
  struct Route {
    Contact contact;
    bool nearby = false;
    Heartbeat heartbeat;
    std::atomic<LinkKind> kind = LinkKind::None;

    std::mutex mutex;  // Guards the rest. The loop, which alone sets `dropped`, reads it freely.
    std::shared_ptr<Link> link;
    bool dropped = false;
  };
  struct Entry {
    std::shared_ptr<Link> link;
    /// When a connection that has not said who it is gets dropped.
    Deadline expiry = kNoDeadline;
  };

  std::shared_ptr<Link> make_link(std::optional<Rank> peer);
  void dial(Rank peer, const std::shared_ptr<Link>& link);
  void limit_unauthenticated();
  void check_heartbeat(Rank peer, Route& route);
  void report_loss(Rank peer, const std::string& cause);
  void remove(Link& link);
  template <class Predicate>
  void remove_if(Predicate predicate);

  void on_ready(bool readable, bool writable) override;
  void on_link_open(Link& link) override;
  void on_link_message(Rank from, Message message) override;
  void on_link_failed(Link& link, const std::string& cause) override;
  void on_ring_failed(Rank peer) override;

  Poller& poller_;
  Transport::Receiver& receiver_;
  const TransportConfig& config_;
  const std::string own_name_;
  const Credentials credentials_;
  Descriptor listener_;
  bool listener_paused_ = false;
  bool reported_ring_failure_ = false;
  size_t live_peers_ = 0;
  PeerTable<Route> routes_;
  std::unordered_map<Link*, Entry> entries_;
};

}  // namespace tensorcall::detail
