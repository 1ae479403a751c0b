#include <array>
#include <atomic>

#include <tensorcall/transport/bulk/direct_reads.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/links.h>
#include <tensorcall/transport/link/resequencer.h>
#include <tensorcall/transport/tensorpipe/device_pipes.h>
#include <tensorcall/transport/tensorpipe/pipes.h>
#include <tensorcall/transport/tensorpipe/tensorpipe_transport.h>

namespace tensorcall::detail {
namespace {

// Below this, waking a second set of threads costs what it saves.
constexpr uint64_t kLeastBytesToHalve = uint64_t{4} << 20U;

/// Chooses between link and pipe for each message, and merges what arrives on the two.
/// Apart from the counters and `channels_`, its state belongs to the poller's loop.
class TensorPipeTransport final : public Transport,
                                  private Transport::Receiver,
                                  private Pipes::Owner {
 public:
  TensorPipeTransport(const GroupConfig& group, TransportConfig config, const std::string& job,
                      Rank self, WorkerSockets sockets)
      : config_(std::move(config)),
        shared_{*this,   poller_,         reassembler_,
                config_, sockets.contact, group.addressing.port_range},
        links_(poller_, *this, config_, group.name,
               {job, self, group.dynamic ? kMaxRanks : group.world_size, Signer(group.token)},
               std::move(sockets.listener)),
        pipes_{{{0, shared_}, {1, shared_}}},
        device_pipes_(pipes_.size(), shared_),
        direct_reads_(config_) {}

  ~TensorPipeTransport() override { close(); }

  void start(Transport::Receiver& receiver) override {
    receiver_ = &receiver;
    poller_.start(Heartbeat::interval_for(config_.heartbeat_timeout), [this] {
      links_.on_tick();
      for (Pipes& set : pipes_) {
        set.on_tick();
      }
      device_pipes_.on_tick();
    });
  }

  void add_peer(Rank peer, const Contact& contact) override {
    const bool nearby = config_.same_host_shortcuts && contact.network == shared_.self.network;
    links_.add_peer(peer, contact, nearby);
    const Pipes::PeerConfig for_pipes{contact.name, contact.endpoint.address, nearby};
    for (Pipes& set : pipes_) {
      set.add_peer(peer, for_pipes);
    }
    device_pipes_.add_peer(peer, for_pipes);
  }

  void drop_peer(Rank peer, const std::string& cause) override { on_peer_lost(peer, cause); }

  bool carries_from_device(Rank to, const Message& message) override {
    return device_pipes_.carries(to, message);
  }

  void send(Rank to, Message message) override {
    // A pipe needs the two to know each other.
    const bool prefers_link = !config_.pipe_everything || message.precedes_introduction;
    if (prefers_link && fits_frame(message)) {
      (links_.send(to, message) ? ring_messages_ : socket_messages_)
          .fetch_add(1, std::memory_order_relaxed);
      return;
    }
    const uint64_t bytes = message.total_bytes();
    const bool is_on_device = message.has_device_blobs();
    if (const auto offer =
            prefers_link && !is_on_device ? direct_reads_.offer(to, message) : std::nullopt) {
      direct_bytes_.fetch_add(bytes, std::memory_order_relaxed);
      channels_[to].add(TensorChannel::DirectRead);
      links_.send(to, *offer);
      return;
    }
    const uint64_t serial = pipe_messages_.fetch_add(1, std::memory_order_relaxed) + 1;
    pipe_bytes_.fetch_add(bytes, std::memory_order_relaxed);
    // A placeholder among the small messages keeps this message's place in its lane.
    const uint64_t placeholder =
        (prefers_link || is_on_device) && message.header.lane != 0 ? serial : 0;
    if (placeholder != 0) {
      Header header = make_header(ServiceId::Transport, ControlKind::Placeholder, placeholder);
      header.lane = message.header.lane;
      if (prefers_link) {
        links_.send(to, {header});
      } else {
        pipes_[0].send(to, PipeMessage::whole(0, {header}));
      }
    }
    PipeMessage outgoing = PipeMessage::whole(placeholder, std::move(message));
    if (is_on_device) {
      device_pipes_.send(to, std::move(outgoing));
    } else if (prefers_link && bytes >= kLeastBytesToHalve && direct_reads_.is_allowed(to)) {
      pipes_[0].send(to, outgoing.half(serial, PipeMessage::Part::FirstHalf));
      pipes_[1].send(to, outgoing.half(serial, PipeMessage::Part::SecondHalf));
    } else {
      pipes_[0].send(to, std::move(outgoing));
    }
  }

  void begin_polling() override { poller_.begin_polling(); }
  void poll() override { poller_.poll(); }
  void end_polling() override { poller_.end_polling(); }

  void close() override {
    poller_.stop();
    links_.close();
    for (Pipes& set : pipes_) {
      set.close();
    }
    device_pipes_.close();
    reassembler_.clear();
    direct_reads_.close();
    poller_.discard_tasks();
  }

  Traffic traffic() const override {
    const uint64_t ring_messages = ring_messages_;
    return {.link_messages = socket_messages_ + ring_messages,
            .pipe_messages = pipe_messages_,
            .pipe_bytes = pipe_bytes_,
            .ring_messages = ring_messages,
            .direct_bytes = direct_bytes_,
            .device_bytes = device_pipes_.device_bytes()};
  }

  Path path_to(Rank peer) const override {
    const ChannelSet* channels = channels_.find(peer);
    return {links_.kind(peer),
            channels == nullptr ? std::vector<TensorChannel>() : channels->list()};
  }

 private:
  struct Inbox {
    std::optional<Resequencer> resequencer;
    bool lost = false;
  };

  Resequencer& inbox_of(Rank from) {
    auto& resequencer = inboxes_[from].resequencer;
    return resequencer ? *resequencer : resequencer.emplace([this, from](Message message) {
      receiver_->on_message(from, std::move(message));
    });
  }

  Pipes& pipes_for(Rank peer, uint64_t set) {
    return set < pipes_.size() ? pipes_[set] : device_pipes_.pipes_for(peer, set);
  }

  void on_message(Rank from, Message message) override {
    const Header& header = message.header;
    if (header.service != ServiceId::Transport) {
      inbox_of(from).on_link_message(std::move(message));
      return;
    }
    switch (static_cast<ControlKind>(header.kind)) {
      case ControlKind::Placeholder:
        return inbox_of(from).on_placeholder(header.lane, header.id);
      case ControlKind::PipeRequest:
        return pipes_for(from, header.id).on_request(from, std::move(message.body));
      case ControlKind::PipeOffer:
        return pipes_for(from, header.id).on_offer(from, std::move(message.body));
      case ControlKind::ChannelQuestion:
        return device_pipes_.on_question(from, std::move(message.body));
      case ControlKind::ChannelAnswer:
        return device_pipes_.on_answer(from, std::move(message.body));
      case ControlKind::ReadOffer:
        return on_read_offer(from, header.id, std::move(message.body));
      case ControlKind::ReadDone:
        return direct_reads_.on_done(from, header.id);
      default:
        Reader::fail("it is of an unknown kind");
    }
  }

  void on_read_offer(Rank from, uint64_t serial, Bytes offer) {
    Message message = direct_reads_.read(std::move(offer));
    channels_[from].add(TensorChannel::DirectRead);
    links_.send(from, {make_header(ServiceId::Transport, ControlKind::ReadDone, serial)});
    inbox_of(from).on_link_message(std::move(message));
  }

  void on_peer_lost(Rank peer, const std::string& cause) override {
    if (Inbox& inbox = inboxes_[peer]; !std::exchange(inbox.lost, true)) {
      inbox.resequencer.reset();
      links_.drop(peer);
      for (Pipes& set : pipes_) {
        set.drop(peer);
      }
      device_pipes_.drop(peer);
      reassembler_.drop(peer);
      direct_reads_.drop(peer);
      receiver_->on_peer_lost(peer, cause);
    }
  }

  void send_on_link(Rank to, const Message& message) override { links_.send(to, message); }

  void on_pipe_message(Rank from, uint64_t placeholder, Message message) override {
    if (placeholder == 0) {
      on_message(from, std::move(message));
    } else {
      inbox_of(from).on_bulk_message(placeholder, std::move(message));
    }
  }

  void on_pipe_open(Rank peer, TensorChannel channel) override {
    channels_[peer].add(channel);
    if (channel == TensorChannel::Cma) {
      direct_reads_.allow(peer);
    }
  }

  void on_pipe_failed(Rank peer, const std::string& cause) override {
    links_.drain(peer);
    on_peer_lost(peer, "its pipe failed: " + cause);
  }

  const TransportConfig config_;
  Poller poller_;
  Reassembler reassembler_;
  const Pipes::Shared shared_;
  Links links_;
  std::array<Pipes, 2> pipes_;
  DevicePipes device_pipes_;
  DirectReads direct_reads_;
  Transport::Receiver* receiver_ = nullptr;
  PeerTable<Inbox> inboxes_;
  PeerTable<ChannelSet> channels_;
  std::atomic<uint64_t> socket_messages_ = 0;
  std::atomic<uint64_t> ring_messages_ = 0;
  std::atomic<uint64_t> pipe_messages_ = 0;
  std::atomic<uint64_t> pipe_bytes_ = 0;
  std::atomic<uint64_t> direct_bytes_ = 0;
};

}  // namespace

std::optional<std::string> tensorpipe_obstacle() {
  return std::nullopt;  // Its socket transport and channel need nothing that we do not.
}

std::unique_ptr<Transport> make_tensorpipe_transport(const GroupConfig& group,
                                                     const TransportConfig& config,
                                                     const std::string& job, Rank self,
                                                     WorkerSockets sockets) {
  return std::make_unique<TensorPipeTransport>(group, config, job, self, std::move(sockets));
}

}  // namespace tensorcall::detail
