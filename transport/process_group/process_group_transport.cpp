#include <atomic>
#include <future>

#include <ATen/ops/zeros.h>
#include <c10/util/thread_name.h>

#include <tensorcall/transport/bulk/buffer_pool.h>
#include <tensorcall/transport/process_group/gloo.h>
#include <tensorcall/transport/process_group/peer_channel.h>
#include <tensorcall/transport/process_group/process_group_transport.h>

namespace tensorcall::detail {
namespace {

// A live peer always has a receive posted, so only a frozen one uses this up.
constexpr std::chrono::milliseconds kGoodbyeTime{500};

/// A channel for each peer. `delivery_` makes their threads take turns at the receiver.
class ProcessGroupTransport final : public Transport, private Transport::Receiver {
 public:
  ProcessGroupTransport(c10::intrusive_ptr<c10d::Backend> backend, TransportConfig config,
                        const std::string& job, const Signer& signer, const std::string& network)
      : config_(std::move(config)),
        credentials_{job,    backend->getRank(), backend->getSize(),
                     signer, config_.encrypt,    config_.same_host_shortcuts ? network : ""},
        channels_(backend->getSize()) {
    shared_.backend = std::move(backend);
  }

  ~ProcessGroupTransport() override { close(); }

  void start(Transport::Receiver& receiver) override {
    receiver_ = &receiver;
    for (Rank peer = 0; peer < std::ssize(channels_); ++peer) {
      if (peer != shared_.backend->getRank()) {
        channels_[peer] = std::make_unique<PeerChannel>(shared_, peer, config_, credentials_,
                                                        static_cast<Transport::Receiver&>(*this));
      }
    }
    try {
      const SigpipeBlock block;
      // All channels must exist first, since what arrives on one may be sent on through another.
      for_each_channel([](PeerChannel& channel) { channel.start(); });
      heartbeat_thread_ = std::thread([this] { check_heartbeats(); });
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
    if (heartbeat_thread_.joinable()) {
      closed_.set_value();
      heartbeat_thread_.join();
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
  void check_heartbeats() {
    c10::setThreadName("tensorcall-beat");
    const auto closed = closed_.get_future();
    const Duration interval = Heartbeat::interval_for(config_.heartbeat_timeout);
    Deadline next = Clock::now() + interval;
    while (closed.wait_until(next) == std::future_status::timeout) {
      next = Clock::now() + interval;
      for_each_channel(
          [&](PeerChannel& channel) { next = std::min(next, channel.check_heartbeat()); });
      config_.buffers->free_stale();
    }
  }

  void on_message(Rank from, Message message) override {
    if (const std::scoped_lock lock(delivery_); receiver_ != nullptr) {
      receiver_->on_message(from, std::move(message));
    }
  }

  void on_peer_lost(Rank peer, const std::string& cause) override {
    if (const std::scoped_lock lock(delivery_); receiver_ != nullptr) {
      receiver_->on_peer_lost(peer, cause);
    }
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
  const Credentials credentials_;
  SharedBackend shared_;
  std::mutex delivery_;
  Transport::Receiver* receiver_ = nullptr;
  std::vector<std::unique_ptr<PeerChannel>> channels_;  // Null for this worker.
  std::atomic<uint64_t> messages_ = 0;
  std::promise<void> closed_;
  std::thread heartbeat_thread_;
};

/// Returns every rank's text, by rank. None may be longer than a worker's name.
std::vector<std::string> gather_texts(c10d::Backend& group, const std::string& text,
                                      Duration timeout) {
  constexpr int64_t kRoom = kLongestWorkerName + 1;
  std::vector mine{at::zeros({kRoom}, at::kByte)};
  text.copy(static_cast<char*>(mine[0].data_ptr()), kRoom);
  std::vector<std::vector<at::Tensor>> all{at::zeros({group.getSize(), kRoom}, at::kByte).unbind()};
  c10d::AllgatherOptions options;
  options.timeout = gloo_timeout(timeout);
  group.allgather(all, mine, options)->wait();

  std::vector<std::string> texts;
  for (const at::Tensor& row : all[0]) {
    const std::string padded(static_cast<const char*>(row.data_ptr()), kRoom);
    texts.push_back(padded.substr(0, padded.find('\0')));
  }
  return texts;
}

}  // namespace

std::unique_ptr<Transport> make_process_group_transport(c10::intrusive_ptr<c10d::Backend> backend,
                                                        const TransportConfig& config,
                                                        const std::string& job,
                                                        const Signer& signer) {
  // Nothing tells this host from a clone of it, so all is encrypted.
  return std::make_unique<ProcessGroupTransport>(std::move(backend), config, job, signer, "");
}

std::unique_ptr<Transport> make_gloo_transport(Rendezvous& rendezvous,
                                               const TransportConfig& config) {
  // Cloned hosts have one identity, but two addresses.
  return std::make_unique<ProcessGroupTransport>(connect_gloo(rendezvous, Duration::zero()), config,
                                                 rendezvous.job(), rendezvous.config().signer(),
                                                 network_identity() + rendezvous.local_address());
}

std::vector<Member> meet_over(c10d::Backend& group, const std::string& name, Duration timeout) {
  const auto names = gather_texts(group, name, timeout);
  const auto greetings =
      gather_texts(group, std::to_string(kWireVersion) + " " + random_nonce(), timeout);
  std::vector<Member> members;
  members.reserve(greetings.size());
  for (const std::string& greeting : greetings) {
    members.push_back({.name = names[members.size()],
                       .rank = static_cast<Rank>(members.size()),
                       .nonce = greeting.substr(greeting.find(' ') + 1),
                       .version = static_cast<uint32_t>(std::stoul(greeting))});
  }
  return members;
}

}  // namespace tensorcall::detail
