#pragma once

#include <exception>
#include <list>
#include <memory>

#include <tensorcall/transport/connection/connection.h>
#include <tensorcall/transport/connection/event_loop.h>

namespace tensorcall::detail {

/// A socket that is connecting, or whose handshake is under way. It belongs to its loop.
class PendingConnection {
 public:
  /// This is called once, with the connection or the error, and must destroy `pending`.
  using Done = std::function<void(PendingConnection& pending, std::shared_ptr<Connection>,
                                  const std::exception_ptr&)>;

  PendingConnection(EventLoop& loop, Descriptor socket, Handshake handshake, Done done);

  bool is_connected() const { return is_connected_; }
  bool is_stranger() const { return !handshake_.has_seen_key(); }
  Clock::time_point started() const { return started_; }

 private:
  void on_ready();

  const Clock::time_point started_ = Clock::now();
  const std::shared_ptr<Connection> connection_;
  Handshake handshake_;
  Done done_;
  bool is_connected_ = false;
  EventLoop::Watch watch_;
};

/// Accepts connections at a port, and passes on those that have shown the token. Strangers can hold
/// only so many descriptors, and none for long. It belongs to its loop.
class Listener {
 public:
  struct Config {
    /// Beyond this many unfinished handshakes, the oldest makes way, and a stranger's first.
    size_t most_pending = 0;
    std::function<void(std::shared_ptr<Connection>)> on_connection;
    /// See `Handshake::AsAcceptor`.
    std::function<bool(Rank)> is_dropped = {};
  };

  /// `credentials` must outlive the listener.
  Listener(EventLoop& loop, const Credentials& credentials, Descriptor socket, Config config);

  void set_most_pending(size_t count) { config_.most_pending = count; }
  /// Returns a serial for a handshake, above those of all that it has accepted or given out.
  uint64_t next_serial() { return ++serials_; }

 private:
  void accept();
  void on_time();

  EventLoop& loop_;
  const Credentials& credentials_;
  Config config_;
  uint64_t serials_ = 0;
  std::list<PendingConnection> pending_;  // The oldest first.
  // The port closes before its connections, so that whoever sees one of those end finds it free.
  const Descriptor socket_;
  EventLoop::Watch watch_;
  EventLoop::Timer timer_;
};

}  // namespace tensorcall::detail
