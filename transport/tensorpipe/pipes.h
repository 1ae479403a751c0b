#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <tensorcall/transport/link/poller.h>
#include <tensorcall/transport/peer_table.h>
#include <tensorcall/transport/tensorpipe/pipe.h>
#include <tensorcall/transport/tensorpipe/pipe_factory.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

/// A worker's TensorPipe pipes, made on first use.
///
/// A stray connection can abort a process through a TensorPipe listener, so none stays open:
///
///     requester                             peer
///     PipeRequest(nonce)    -- link ->      listens on a fresh port
///     connects              <- link --      PipeOffer(port)
///     nonce                 -- pipe ->      closes the listener
///     sends its backlog     <- pipe --      nonce
///
/// As with links, each side reads every pipe and keeps sending on the one that it had first.
///
/// Closing a pipe does not stop a peer that is copying out of this process, and what it copies may
/// be freed or changed from then on. So a marker is wiped first, and the peer looks at it after
/// each such copy.
///
/// Any thread may `send`, `open` and ask `is_open`. All else happens on the poller's loop.
class Pipes {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void send_on_link(Rank to, const Message& message) = 0;
    virtual void on_pipe_message(Rank from, uint64_t placeholder, Message message) = 0;
    /// If the channel is `Cma`, each side has shown that it can read the other's memory.
    virtual void on_pipe_open(Rank peer, TensorChannel channel) = 0;
    virtual void on_pipe_failed(Rank peer, const std::string& cause) = 0;
  };

  struct PeerConfig {
    std::string name;
    std::string address;
    /// Whether the peer seems to be on this host, so that reading its memory is worth a try.
    bool nearby = false;
  };

  /// What all sets of one worker have in common.
  struct Shared {
    Owner& owner;
    Poller& poller;
    Reassembler& reassembler;
    const TransportConfig& config;
    Contact self;
    std::optional<PortRange> ports;
  };

  /// A worker can have several sets, each with TensorPipe contexts of its own. Their requests and
  /// offers bear `set` as their id. `shared` must outlive the set.
  Pipes(uint64_t set, const Shared& shared, DeviceChannelChoice for_devices = {})
      : set_(set),
        shared_(shared),
        factory_(shared.self.endpoint.address, shared.ports, std::move(for_devices)) {}

  void add_peer(Rank rank, PeerConfig config) { peers_[rank].config = std::move(config); }
  void send(Rank to, PipeMessage message);
  /// Makes a pipe ahead of the first `send`.
  void open(Rank to);
  /// Whether a `send` would write at once, on the calling thread.
  bool is_open(Rank to);
  void on_request(Rank from, Bytes body);
  void on_offer(Rank from, Bytes body);
  void on_tick();
  /// Closes the pipes to a peer, for good.
  void drop(Rank rank);
  /// Call this only after the loop has stopped.
  void close();

 private:
  /// A pipe that is being made.
  struct Attempt {
    std::string nonce;
    std::shared_ptr<tensorpipe::Listener> listener = {};
    std::shared_ptr<Pipe> pipe = {};
    Deadline expiry = kNoDeadline;
    /// The probe of the peer's memory, if the pipe uses cross-memory attach.
    std::optional<MemoryProbe> probe = {};
  };

  struct Peer {
    PeerConfig config;
    Attempt requested;
    Attempt offered;
    int requests = 0;
    /// A request of the peer's that waits for a free port, until `postponed_until` runs out.
    Bytes postponed;
    Deadline postponed_until = kNoDeadline;
    /// The open pipes, each with the probe of the attempt that made it.
    std::map<std::shared_ptr<Pipe>, std::optional<MemoryProbe>> established;
    /// What this worker's probes point to.
    std::string marker;

    /// Guards the rest. The loop, which alone sets the first two, reads those freely.
    std::mutex mutex;
    std::shared_ptr<Pipe> outgoing;
    bool dropped = false;
    bool wanted = false;
    std::vector<PipeMessage> backlog;
  };

  MemoryProbe probe_for(Peer& peer);
  void request(Rank rank);
  void offer(Rank rank);
  void offer_postponed();
  size_t attempts_under_way() const;
  void accept(Rank rank);
  std::shared_ptr<Pipe> adopt(Rank rank, std::shared_ptr<tensorpipe::Pipe> pipe);
  void on_message(Rank rank, const std::shared_ptr<Pipe>& pipe, uint64_t placeholder,
                  Message message);
  void on_failure(Rank rank, const std::shared_ptr<Pipe>& pipe, const std::string& cause);
  void give_up_cross_memory(Peer& peer) const;
  void establish(Rank rank, Attempt& attempt);
  static void abandon(Attempt& attempt);
  /// Runs a step on the loop. If the step throws, the peer counts as lost.
  void post(Rank rank, std::function<void()> step);

  const uint64_t set_;
  const Shared& shared_;
  PipeFactory factory_;
  PeerTable<Peer> peers_;
};

}  // namespace tensorcall::detail
