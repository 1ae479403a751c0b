#include <atomic>

#include <tensorcall/transport/tensorpipe/control_kind.h>
#include <tensorcall/transport/tensorpipe/links.h>
#include <tensorcall/transport/tensorpipe/pipes.h>
#include <tensorcall/transport/tensorpipe/resequencer.h>
#include <tensorcall/transport/tensorpipe/tensorpipe_transport.h>

namespace tensorcall::detail {
namespace {

std::vector<Pipes::PeerConfig> describe_peers(const Rendezvous& rendezvous,
                                              const std::vector<Endpoint>& endpoints,
                                              bool same_host_shortcuts) {
  const std::string& here = rendezvous.members()[rendezvous.config().rank].network_identity;
  std::vector<Pipes::PeerConfig> peers;
  for (const Member& member : rendezvous.members()) {
    peers.push_back({member.name, endpoints[member.rank].address,
                     same_host_shortcuts && member.network_identity == here});
  }
  return peers;
}

/// Chooses between link and pipe for each message, and merges what arrives on the two.
/// Apart from the counters, its state belongs to the poller's loop.
class TensorPipeTransport final : public Transport,
                                  private Transport::Receiver,
                                  private Pipes::Owner {
 public:
  TensorPipeTransport(const Rendezvous& rendezvous, const TransportConfig& config,
                      Descriptor listener, const std::vector<Endpoint>& endpoints)
      : pipe_everything_(config.pipe_everything),
        links_(poller_, *this,
               {rendezvous.job(), rendezvous.config().rank, rendezvous.config().world_size,
                Signer(rendezvous.config().token)},
               std::move(listener), endpoints),
        pipes_(*this, poller_, config.buffers, config.limits, rendezvous.config().rank,
               rendezvous.config().addressing.port_range,
               describe_peers(rendezvous, endpoints, config.same_host_shortcuts)),
        inboxes_(endpoints.size()) {}

  ~TensorPipeTransport() override { close(); }

  void start(Transport::Receiver& receiver) override {
    receiver_ = &receiver;
    for (Rank from = 0; from < std::ssize(inboxes_); ++from) {
      inboxes_[from] = std::make_unique<Resequencer>(
          [&receiver, from](Message message) { receiver.on_message(from, std::move(message)); });
    }
    poller_.start([this] {
      links_.on_tick();
      pipes_.on_tick();
    });
  }

  void send(Rank to, Message message) override {
    if (!pipe_everything_ && fits_frame(message)) {
      link_messages_.fetch_add(1, std::memory_order_relaxed);
      links_.send(to, message);
      return;
    }
    const uint64_t serial = pipe_messages_.fetch_add(1, std::memory_order_relaxed) + 1;
    pipe_bytes_.fetch_add(message.total_bytes(), std::memory_order_relaxed);
    const uint64_t ticket = !pipe_everything_ && message.header.lane != 0 ? serial : 0;
    if (ticket != 0) {
      Header placeholder = make_header(ServiceId::Transport, ControlKind::Placeholder, ticket);
      placeholder.lane = message.header.lane;
      links_.send(to, {placeholder});
    }
    pipes_.send(to, ticket, std::move(message));
  }

  void begin_polling() override { poller_.begin_polling(); }
  void poll() override { poller_.poll(); }
  void end_polling() override { poller_.end_polling(); }

  void close() override {
    poller_.stop();
    links_.close();
    pipes_.close();
    poller_.discard_tasks();
  }

  Traffic traffic() const override { return {link_messages_, pipe_messages_, pipe_bytes_}; }

 private:
  void on_message(Rank from, Message message) override {
    const Header& header = message.header;
    if (header.service != ServiceId::Transport) {
      inboxes_[from]->on_link_message(std::move(message));
      return;
    }
    switch (static_cast<ControlKind>(header.kind)) {
      case ControlKind::Placeholder:
        return inboxes_[from]->on_placeholder(header.lane, header.id);
      case ControlKind::PipeRequest:
        return pipes_.on_request(from, std::move(message.body));
      case ControlKind::PipeOffer:
        return pipes_.on_offer(from, std::move(message.body));
      default:
        Reader::fail("it is of an unknown kind");
    }
  }

  void on_peer_lost(Rank peer, const std::string& cause) override {
    if (std::exchange(inboxes_[peer], nullptr)) {
      links_.drop(peer);
      pipes_.drop(peer);
      receiver_->on_peer_lost(peer, cause);
    }
  }

  void send_on_link(Rank to, const Message& message) override { links_.send(to, message); }

  void on_pipe_message(Rank from, uint64_t ticket, Message message) override {
    inboxes_[from]->on_pipe_message(ticket, std::move(message));
  }

  void on_pipe_failed(Rank peer, const std::string& cause) override {
    links_.drain(peer);
    on_peer_lost(peer, "its pipe failed: " + cause);
  }

  const bool pipe_everything_;
  Poller poller_;
  Links links_;
  Pipes pipes_;
  Transport::Receiver* receiver_ = nullptr;
  std::vector<std::unique_ptr<Resequencer>> inboxes_;  // Null for a lost peer.
  std::atomic<uint64_t> link_messages_ = 0;
  std::atomic<uint64_t> pipe_messages_ = 0;
  std::atomic<uint64_t> pipe_bytes_ = 0;
};

}  // namespace

std::optional<std::string> tensorpipe_obstacle() {
  return std::nullopt;  // Its socket transport and channel need nothing that we do not.
}

std::unique_ptr<Transport> make_tensorpipe_transport(Rendezvous& rendezvous,
                                                     const TransportConfig& config) {
  Descriptor listener = listen_on(
      PortLease(rendezvous.local_address(), rendezvous.config().addressing.port_range).endpoint);
  std::vector<Endpoint> endpoints;
  for (Bytes& record : rendezvous.all_gather(pack(local_endpoint(listener)))) {
    endpoints.push_back(unpack<Endpoint>(std::move(record)));
  }
  return std::make_unique<TensorPipeTransport>(rendezvous, config, std::move(listener), endpoints);
}

}  // namespace tensorcall::detail
