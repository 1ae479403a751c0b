#include <atomic>
#include <future>

#include <c10/util/thread_name.h>

#include <tensorcall/transport/process_group/gloo.h>
#include <tensorcall/transport/process_group/peer_channel.h>
#include <tensorcall/transport/process_group/process_group_transport.h>

namespace tensorcall::detail {
namespace {

// A live peer always has a receive posted, so only a frozen one uses this up.
constexpr std::chrono::milliseconds kGoodbyeTime{500};

/// A channel for each peer. `delivery_` makes their threads take turns at the receiver.
class ProcessGroupTransport final : public Transport {
 public:
  ProcessGroupTransport(c10::intrusive_ptr<c10d::Backend> backend, TransportConfig config)
      : config_(std::move(config)), channels_(backend->getSize()) {
    shared_.backend = std::move(backend);
  }

  ~ProcessGroupTransport() override { close(); }

  void start(Receiver& receiver) override {
    receiver_ = &receiver;
    for (Rank peer = 0; peer < std::ssize(channels_); ++peer) {
      if (peer != shared_.backend->getRank()) {
        channels_[peer] =
            std::make_unique<PeerChannel>(shared_, peer, config_, callbacks_for(peer));
      }
    }
    try {
      const SigpipeBlock block;
      // Only now, since what arrives on one channel may be sent on through any other.
      for_each_channel([](PeerChannel& channel) { channel.start(); });
      pulse_thread_ = std::thread([this] { check_pulses(); });
    } catch (...) {
      close();
      throw;
    }
  }

  void send(Rank to, Message message) override {
    messages_.fetch_add(1, std::memory_order_relaxed);
    channels_[to]->send(std::move(message));
  }

  void close() override {
    {
      const std::scoped_lock lock(delivery_);
      receiver_ = nullptr;
    }
    if (pulse_thread_.joinable()) {
      closed_.set_value();
      pulse_thread_.join();
    }
    const Deadline deadline = Clock::now() + kGoodbyeTime;
    for_each_channel([](PeerChannel& channel) { channel.say_goodbye(); });
    for_each_channel([&](PeerChannel& channel) { channel.wait_until_sent(deadline); });
    for_each_channel([](PeerChannel& channel) { channel.stop(); });
    shared_.backend.reset();
  }

  Traffic traffic() const override { return {.process_group_messages = messages_}; }
  Path path_to(Rank /*peer*/) const override {
    return {LinkKind::ProcessGroup, {TensorChannel::ProcessGroup}};
  }

 private:
  void check_pulses() {
    c10::setThreadName("tensorcall-beat");
    const auto closed = closed_.get_future();
    const Duration interval = Pulse::interval_for(config_.heartbeat_timeout);
    while (closed.wait_for(interval) == std::future_status::timeout) {
      for_each_channel([](PeerChannel& channel) { channel.check_pulse(); });
    }
  }

  PeerChannel::Callbacks callbacks_for(Rank peer) {
    return {[this, peer](Message message) {
              if (const std::scoped_lock lock(delivery_); receiver_ != nullptr) {
                receiver_->on_message(peer, std::move(message));
              }
            },
            [this, peer](const std::string& cause) {
              if (const std::scoped_lock lock(delivery_); receiver_ != nullptr) {
                receiver_->on_peer_lost(peer, cause);
              }
            }};
  }

  template <class Visit>
  void for_each_channel(Visit visit) {
    for (const auto& channel : channels_) {
      if (channel) {
        visit(*channel);
      }
    }
  }

  const TransportConfig config_;
  SharedBackend shared_;
  std::mutex delivery_;
  Receiver* receiver_ = nullptr;
  std::vector<std::unique_ptr<PeerChannel>> channels_;  // Null for this worker.
  std::atomic<uint64_t> messages_ = 0;
  std::promise<void> closed_;
  std::thread pulse_thread_;
};

}  // namespace

std::unique_ptr<Transport> make_process_group_transport(c10::intrusive_ptr<c10d::Backend> backend,
                                                        const TransportConfig& config) {
  return std::make_unique<ProcessGroupTransport>(std::move(backend), config);
}

std::unique_ptr<Transport> make_gloo_transport(Rendezvous& rendezvous,
                                               const TransportConfig& config) {
  return make_process_group_transport(connect_gloo(rendezvous, Duration::zero()), config);
}

}  // namespace tensorcall::detail
