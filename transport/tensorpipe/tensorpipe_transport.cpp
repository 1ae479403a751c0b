#include <algorithm>
#include <atomic>

#include <tensorcall/base/log.h>
#include <tensorcall/transport/bulk/direct_reads.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/links.h>
#include <tensorcall/transport/link/resequencer.h>
#include <tensorcall/transport/tensorpipe/device_pipes.h>
#include <tensorcall/transport/tensorpipe/pipes.h>
#include <tensorcall/transport/tensorpipe/tensorpipe_transport.h>

namespace tensorcall::detail {
namespace {

/// The purposes above this one are those of the devices' pipes.
constexpr uint32_t kPipePurpose = Links::kPurpose + 1;

/// Leaves most of the heartbeat timeout for making a connection again.
Duration patience_for(Duration heartbeat_timeout) {
  constexpr Duration kLongest = std::chrono::milliseconds(2500);
  return heartbeat_timeout == Duration::zero()
             ? kLongest
             : std::clamp<Duration>(heartbeat_timeout / 4, std::chrono::seconds(1), kLongest);
}

/// Chooses the way of each message, and merges what arrives by the several ways.
/// Apart from the counters and `channels_`, its state belongs to the poller's loop.
class TensorPipeTransport final : public Transport,
                                  private Transport::Receiver,
                                  private Pipes::Owner {
 public:
  TensorPipeTransport(const GroupConfig& group, TransportConfig config, const std::string& job,
                      Rank self, WorkerSockets sockets)
      : config_(std::move(config)),
        network_(config_.same_host_shortcuts ? sockets.contact.network : ""),
        port_(*loop_,
              {job, self, group.dynamic ? kMaxRanks : group.world_size, group.signer(),
               config_.encrypt, network_},
              std::move(sockets.listener), port_config()),
        shared_{*this, poller_, port_, config_, group.name, self},
        links_(poller_, port_, *this, config_, group.name, self),
        pipes_(kPipePurpose, shared_, loop_),
        device_pipes_(kPipePurpose, shared_),
        direct_reads_(config_, std::bind_front(&Poller::post, &poller_)) {}

  ~TensorPipeTransport() override { close(); }

  void start(Transport::Receiver& receiver) override {
    receiver_ = &receiver;
    const auto tick = [this] {
      config_.buffers->free_stale();
      return links_.on_tick();
    };
    poller_.start(tick, [this] { links_.flush(); });
  }

  void add_peer(Rank peer, const Contact& contact) override {
    const bool nearby = config_.same_host_shortcuts && contact.network == network_;
    inboxes_[peer].name = contact.name;
    raise_descriptor_limit(
        descriptors_wanted_for(++live_peers_, config_.limits.max_unauthenticated_connections));
    port_.add_peer(peer, contact.endpoint);
    links_.add_peer(peer, contact);
    device_pipes_.add_peer(peer, {contact.name, nearby});
    if (nearby) {
      direct_reads_.allow(peer);
    }
  }

  void drop_peer(Rank peer, const std::string& cause) override { on_peer_lost(peer, cause); }

  bool carries_from_device(Rank to, const Message& message) override {
    return device_pipes_.carries(to, message);
  }

  bool shares_snapshots_with(Rank peer) override {
    return !config_.pipe_everything && direct_reads_.is_allowed(peer);
  }

  void send(Rank to, Message message) override {
    // A pipe needs the two to know each other.
    const bool prefers_link = !config_.pipe_everything || message.precedes_introduction;
    if (prefers_link && fits_frame(message)) {
      (links_.send(to, message) ? ring_messages_ : socket_messages_)
          .fetch_add(1, std::memory_order_relaxed);
      return;
    }
    const uint64_t serial = serials_.fetch_add(1, std::memory_order_relaxed) + 1;
    const bool is_on_device = message.has_device_blobs();
    if (const auto offer = prefers_link && !is_on_device ? direct_reads_.offer(to, serial, message)
                                                         : std::nullopt) {
      links_.send(to, *offer);
      return;
    }
    if (const uint64_t bytes = message.total_bytes();
        prefers_link && !is_on_device && links_.send_bulk(to, message)) {
      socket_messages_.fetch_add(1, std::memory_order_relaxed);
      link_bytes_.fetch_add(bytes, std::memory_order_relaxed);
      on_channel_used(to, TensorChannel::Basic);
      return;
    }
    links_.open(to);
    // A placeholder among the small messages keeps this message's place in its lane.
    const uint64_t placeholder =
        (prefers_link || is_on_device) && message.header.lane != 0 ? serial : 0;
    if (placeholder != 0) {
      Header header = make_header(ServiceId::Transport, ControlKind::Placeholder, placeholder);
      header.lane = message.header.lane;
      if (prefers_link) {
        links_.send(to, {header});
      } else {
        pipes_.send(to, 0, {header});
      }
    }
    send_through_pipe(to, placeholder, std::move(message));
  }

  void begin_polling() override { poller_.begin_polling(); }
  void poll() override { poller_.poll(); }
  void end_polling(AfterPolling next) override { poller_.end_polling(next); }

  void close() override {
    poller_.stop();
    // The port is first, so that a peer which sees its link end is refused when it dials again.
    port_.close();
    links_.close();
    direct_reads_.close();
    pipes_.close();
    device_pipes_.close();
    poller_.discard_tasks();
    loop_->stop();
    poller_.discard_tasks();
  }

  Traffic traffic() const override {
    const uint64_t ring_messages = ring_messages_;
    return {.link_messages = socket_messages_ + ring_messages,
            .pipe_messages = pipe_messages_,
            .pipe_bytes = pipe_bytes_,
            .ring_messages = ring_messages,
            .direct_bytes = direct_bytes_,
            .device_bytes = device_pipes_.device_bytes(),
            .link_bytes = link_bytes_};
  }

  Path path_to(Rank peer) const override {
    const ChannelSet* used = channels_.find(peer);
    return {links_.kind(peer), used == nullptr ? std::vector<TensorChannel>() : used->list()};
  }

 private:
  struct Inbox {
    /// This is empty until the peer has been added.
    std::string name;
    std::optional<Resequencer> resequencer;
    bool lost = false;
  };

  Port::Config port_config() {
    return {config_.limits.max_unauthenticated_connections, patience_for(config_.heartbeat_timeout),
            [this](const std::shared_ptr<Connection>& connection) {
              poller_.post([this, connection] { on_connection(connection); });
            },
            [this](Rank peer, const std::string& cause, bool is_final) {
              poller_.post([=, this] { links_.on_dial_failed(peer, cause, is_final); });
            }};
  }

  /// Runs a step on the poller's loop, unless the peer is lost. If the step throws, it is.
  template <class Step>
  void for_live_peer(Rank peer, Step step) {
    try {
      if (!inboxes_[peer].lost) {
        step();
      }
    } catch (const std::exception& error) {
      on_peer_lost(peer, error.what());
    }
  }

  void on_connection(const std::shared_ptr<Connection>& connection) {
    for_live_peer(connection->terms().peer, [&] {
      if (const uint32_t purpose = connection->terms().purpose; purpose == Links::kPurpose) {
        links_.on_connection(connection);
      } else {
        (purpose == kPipePurpose ? pipes_ : device_pipes_.pipes_for(purpose))
            .on_connection(connection);
      }
    });
  }

  void send_through_pipe(Rank to, uint64_t placeholder, Message message) {
    pipe_messages_.fetch_add(1, std::memory_order_relaxed);
    pipe_bytes_.fetch_add(message.total_bytes(), std::memory_order_relaxed);
    if (message.has_device_blobs()) {
      device_pipes_.send(to, placeholder, std::move(message));
    } else {
      pipes_.send(to, placeholder, std::move(message));
    }
  }

  Resequencer& inbox_of(Rank from) {
    auto& resequencer = inboxes_[from].resequencer;
    return resequencer ? *resequencer : resequencer.emplace([this, from](Message message) {
      receiver_->on_message(from, std::move(message));
    });
  }

  /// The links call this.
  void on_message(Rank from, Message message) override {
    if (!fits_frame(message)) {
      on_channel_used(from, TensorChannel::Basic);
    }
    dispatch(from, std::move(message));
  }

  void dispatch(Rank from, Message message) {
    const Header& header = message.header;
    if (header.service != ServiceId::Transport) {
      inbox_of(from).on_link_message(std::move(message));
      return;
    }
    switch (static_cast<ControlKind>(header.kind)) {
      case ControlKind::Placeholder:
        return inbox_of(from).on_placeholder(header.lane, header.id);
      case ControlKind::ChannelQuestion:
        return device_pipes_.on_question(from, std::move(message.body));
      case ControlKind::ChannelAnswer:
        return device_pipes_.on_answer(from, std::move(message.body));
      case ControlKind::ReadOffer:
        return on_read_offer(from, std::move(message));
      case ControlKind::ReadDone:
        return on_read_done(from, header.id);
      case ControlKind::ReadRefused:
        return on_read_refused(from, header.id, unpack<bool>(std::move(message.body)));
      default:
        Reader::fail("it is of an unknown kind");
    }
  }

  /// An offer is also its message's placeholder, whichever way that comes in the end.
  void on_read_offer(Rank from, Message offer) {
    const uint64_t serial = offer.header.id;
    const uint64_t placeholder = offer.header.lane != 0 ? serial : 0;
    if (placeholder != 0) {
      inbox_of(from).on_placeholder(offer.header.lane, placeholder);
    }
    direct_reads_.read(from, std::move(offer.body), [=, this](DirectReads::Outcome outcome) {
      for_live_peer(from, [&] {
        if (!outcome.message) {
          const bool is_intended = !config_.same_host_shortcuts || host_restricts_tracing();
          links_.send(from, control_message(ControlKind::ReadRefused, is_intended, serial));
          return;
        }
        on_channel_used(from, outcome.channel);
        links_.send(from, {make_header(ServiceId::Transport, ControlKind::ReadDone, serial)});
        on_bulk_message(from, placeholder, std::move(*outcome.message));
      });
    });
  }

  void on_read_done(Rank from, uint64_t serial) {
    const DirectReads::Outcome sent = direct_reads_.take_back(from, serial);
    direct_bytes_.fetch_add(sent.message->total_bytes(), std::memory_order_relaxed);
    on_channel_used(from, sent.channel);
  }

  void on_read_refused(Rank from, uint64_t serial, bool is_intended) {
    if (direct_reads_.forbid(from)) {
      (is_intended ? log_info : log_warning)(
          shared_.own_name, inboxes_[from].name + " cannot read the memory of " + shared_.own_name +
                                ", so large tensors go over a socket");
    }
    Message message = *direct_reads_.take_back(from, serial).message;
    const uint64_t placeholder = message.header.lane != 0 ? serial : 0;
    send_through_pipe(from, placeholder, std::move(message));
  }

  void on_peer_lost(Rank peer, const std::string& cause) override {
    if (Inbox& inbox = inboxes_[peer]; !std::exchange(inbox.lost, true)) {
      live_peers_ -= inbox.name.empty() ? 0 : 1;
      inbox.resequencer.reset();
      port_.drop(peer);
      links_.drop(peer);
      pipes_.drop(peer);
      device_pipes_.drop(peer);
      direct_reads_.drop(peer);
      receiver_->on_peer_lost(peer, cause);
    }
  }

  void send_on_link(Rank to, const Message& message) override { links_.send(to, message); }

  void on_bulk_message(Rank from, uint64_t placeholder, Message message) override {
    if (inboxes_[from].lost) {
      return;  // A set of pipes that is made after a peer's loss has not dropped it.
    }
    if (placeholder == 0) {
      dispatch(from, std::move(message));
    } else {
      inbox_of(from).on_bulk_message(placeholder, std::move(message));
    }
  }

  void on_channel_used(Rank peer, TensorChannel channel) override { channels_[peer].add(channel); }

  void on_pipe_failed(Rank peer, const std::string& cause) override {
    links_.drain(peer);
    on_peer_lost(peer, "its pipe failed: " + cause);
  }

  const TransportConfig config_;
  /// This is empty if the worker takes no shortcuts.
  const std::string network_;
  Poller poller_;
  const std::shared_ptr<EventLoop> loop_ = std::make_shared<EventLoop>("tensorcall-net");
  Port port_;
  const Pipes::Shared shared_;
  Links links_;
  Pipes pipes_;
  DevicePipes device_pipes_;
  DirectReads direct_reads_;
  Transport::Receiver* receiver_ = nullptr;
  size_t live_peers_ = 0;
  PeerTable<Inbox> inboxes_;
  PeerTable<ChannelSet> channels_;
  std::atomic<uint64_t> serials_ = 0;
  std::atomic<uint64_t> socket_messages_ = 0;
  std::atomic<uint64_t> ring_messages_ = 0;
  std::atomic<uint64_t> pipe_messages_ = 0;
  std::atomic<uint64_t> pipe_bytes_ = 0;
  std::atomic<uint64_t> direct_bytes_ = 0;
  std::atomic<uint64_t> link_bytes_ = 0;
};

}  // namespace

std::optional<std::string> tensorpipe_obstacle() {
  return std::nullopt;  // It runs over our connections, and needs nothing that they do not.
}

std::unique_ptr<Transport> make_tensorpipe_transport(const GroupConfig& group,
                                                     const TransportConfig& config,
                                                     const std::string& job, Rank self,
                                                     WorkerSockets sockets) {
  return std::make_unique<TensorPipeTransport>(group, config, job, self, std::move(sockets));
}

}  // namespace tensorcall::detail
