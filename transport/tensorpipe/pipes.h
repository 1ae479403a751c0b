#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <tensorcall/transport/connection/port.h>
#include <tensorcall/transport/link/poller.h>
#include <tensorcall/transport/peer_table.h>
#include <tensorcall/transport/tensorpipe/pipe.h>
#include <tensorcall/transport/transport.h>

namespace tensorpipe {
class Context;
class Listener;
}  // namespace tensorpipe

namespace tensorcall::detail {

class PipeNetwork;

/// The pipes of one TensorPipe context, made on first use. Each side sends on the pipe that it has
/// opened, and both pipes share one connection.
///
/// Any thread may `send`, `open` and ask `is_open`. All else happens on the poller's loop.
class Pipes {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void send_on_link(Rank to, const Message& message) = 0;
    /// `placeholder` is the id that keeps the message's place in its lane, or 0. See Resequencer.
    virtual void on_bulk_message(Rank from, uint64_t placeholder, Message message) = 0;
    /// Any thread may call this.
    virtual void on_channel_used(Rank peer, TensorChannel channel) = 0;
    virtual void on_pipe_failed(Rank peer, const std::string& cause) = 0;
  };

  /// What all sets of one worker have in common.
  struct Shared {
    Owner& owner;
    Poller& poller;
    Port& port;
    const TransportConfig& config;
    std::string own_name;
    Rank own_rank;
  };

  /// A worker can have several sets, whose connections each have a `purpose` of their own.
  /// TensorPipe's callbacks run on `loop`. `shared` must outlive the set.
  Pipes(uint32_t purpose, const Shared& shared, std::shared_ptr<EventLoop> loop,
        DeviceChannelChoice for_devices = {});
  Pipes(const Pipes&) = delete;
  Pipes& operator=(const Pipes&) = delete;
  ~Pipes() { close(); }

  void send(Rank to, uint64_t placeholder, Message message);
  /// Makes a pipe ahead of the first `send`.
  void open(Rank to) { pipe_to(to); }
  /// Whether a `send` would hand its tensors to their channels at once, on the calling thread.
  bool is_open(Rank to) { return peers_[to].is_open; }
  void on_connection(std::shared_ptr<Connection> connection);
  /// Closes the pipes to a peer, for good.
  void drop(Rank rank);
  /// Returns once every callback has fired. Call this only after the poller has stopped.
  void close();

 private:
  struct Peer {
    std::atomic<bool> is_open = false;
    std::vector<std::shared_ptr<Pipe>> incoming;

    /// Guards the rest. The poller's loop, which alone sets `dropped`, reads that freely.
    std::mutex mutex;
    std::shared_ptr<Pipe> outgoing;
    bool dropped = false;
  };

  /// Opens the pipe if there is none. Returns null for a peer that has been dropped.
  std::shared_ptr<Pipe> pipe_to(Rank rank);
  void accept();
  std::shared_ptr<Pipe> adopt(Rank rank, std::shared_ptr<tensorpipe::Pipe> pipe);
  /// Runs a step on the poller's loop. If the step throws, the peer counts as lost.
  void post(Rank rank, std::function<void()> step);

  const Shared& shared_;
  const DeviceChannelChoice for_devices_;
  const std::shared_ptr<PipeNetwork> network_;
  std::shared_ptr<tensorpipe::Listener> listener_;
  PeerTable<Peer> peers_;

  std::mutex context_mutex_;  // Guards the pointer, which is null once the set has closed.
  std::shared_ptr<tensorpipe::Context> context_;
};

}  // namespace tensorcall::detail
