#pragma once

#include <mutex>
#include <optional>
#include <string>

#include <tensorcall/transport/tensorpipe/handshake.h>
#include <tensorcall/transport/tensorpipe/poller.h>
#include <tensorcall/wire/frame.h>

namespace tensorcall::detail {

/// A control link: one authenticated, framed connection.
///
/// Any thread may `send`. It writes to the socket itself if nobody else is writing, and otherwise
/// leaves its frame to go out with the others. All else happens on the poller's loop.
class Link final : public Poller::Watcher {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void on_link_open(Link& link) = 0;
    virtual void on_link_message(Rank from, Message message) = 0;
    virtual void on_link_failed(Link& link, const std::string& cause) = 0;
  };

  /// With a peer, this side dials. Without, it accepts.
  Link(Owner& owner, Poller& poller, const Credentials& credentials, std::optional<Rank> peer);

  /// Begins the handshake on a socket that is connected or connecting.
  void start(Descriptor socket);
  /// Messages wait until the handshake is done.
  void send(const Message& message);
  /// Delivers what has already arrived, as a last act before the link is closed.
  void drain();
  void close();

  std::optional<Rank> peer() const { return handshake_.peer(); }

  void on_ready(bool readable, bool writable) override;

 private:
  enum class Output : uint8_t { Idle, Writing, Full };

  /// Returns whether there was anything.
  bool receive();
  void continue_handshake(Message message);
  void send_during_handshake(const Message& message);
  void flush(std::unique_lock<std::mutex>& lock);
  bool write_some();

  Owner& owner_;
  Poller& poller_;
  Descriptor socket_;
  Handshake handshake_;
  FrameParser parser_;

  std::mutex mutex_;  // Guards the rest. The loop, which alone sets `closed_`, reads it freely.
  bool closed_ = false;
  bool open_ = false;
  Output output_ = Output::Idle;
  Bytes held_;
  Bytes queued_;

  // These belong to the thread that set `output_` to Writing.
  Bytes writing_;
  size_t written_ = 0;
};

}  // namespace tensorcall::detail
