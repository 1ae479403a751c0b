#pragma once

#include <map>
#include <optional>
#include <set>

#include <tensorcall/base/endpoint.h>
#include <tensorcall/transport/connection/listener.h>

namespace tensorcall::detail {

/// A worker's one port, which makes all its connections to its peers and takes theirs.
///
/// Two workers have at most one connection for each purpose, and either may dial it. When it breaks
/// both dial, which is also how a death shows: the dead worker's host refuses. Each connection that
/// is handed out replaces the one before it, and both sides end up with the same.
///
/// Any thread may call any method, which posts its work to the loop. All state is the loop's.
class Port {
 public:
  struct Config {
    /// This many handshakes may be unfinished, beyond one for each peer.
    size_t most_strangers = 0;
    /// A connection breaks when its peer's host has acknowledged nothing for this long. TCP would
    /// go on with ever longer pauses, and notice too late that a network is back.
    Duration patience = {};

    // These two run on the loop.
    std::function<void(std::shared_ptr<Connection>)> on_connection;
    /// Unless the failure `is_final`, the port tries again.
    std::function<void(Rank peer, const std::string& cause, bool is_final)> on_dial_failed;
  };

  Port(EventLoop& loop, Credentials credentials, Descriptor listener, Config config);
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port() { close(); }

  void add_peer(Rank peer, Endpoint endpoint);
  /// Dials until there is a connection of a later generation than `broken`, which is 0 at first.
  void dial(Rank peer, uint32_t purpose, uint64_t broken);
  /// Stops dialing the peer, and refuses it from now on.
  void drop(Rank peer);
  /// Returns once the port is free. No callback follows. The loop itself must not call this.
  void close();

 private:
  using Key = std::pair<Rank, uint32_t>;
  struct Route {
    /// The generation of the last connection that was handed out.
    uint64_t generation = 0;
    bool is_wanted = false;
    int failed_handshakes = 0;
    int stalled_handshakes = 0;
    Duration pause = {};
    std::list<PendingConnection> attempts;  // The oldest first.
    std::optional<EventLoop::Timer> timer;
  };

  void try_dialing(const Key& key);
  void on_dialed(const Key& key, std::shared_ptr<Connection> connection,
                 const std::exception_ptr& error);
  void hand_out(std::shared_ptr<Connection> connection);
  /// Runs the step on the loop, unless the port has closed.
  void post(EventLoop::Task step);

  EventLoop& loop_;
  const Credentials credentials_;
  const Config config_;
  std::optional<Listener> listener_;
  std::map<Rank, Endpoint> endpoints_;
  std::set<Rank> dropped_;
  std::map<Key, Route> routes_;
};

}  // namespace tensorcall::detail
