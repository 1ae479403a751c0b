#include "simulation/network.h"

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <list>
#include <set>
#include <sstream>
#include <thread>

#include <c10/core/CPUAllocator.h>
#include <c10/util/thread_name.h>

#include "simulation/random.h"

namespace tensorcall::test {
namespace {

using detail::Clock;
using detail::Deadline;

/// What the receiver gets: the same bytes in memory of its own, and nothing that is not sent.
detail::Message as_received(const detail::Message& sent) {
  detail::Message message{sent.header, sent.body};
  for (const detail::Blob& blob : sent.blobs) {
    const c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(blob.size),
                               c10::GetCPUAllocator(),
                               /*resizable=*/true);
    std::memcpy(storage.mutable_data(), blob.data(), blob.size);
    message.blobs.push_back({storage, 0, blob.size});
  }
  return message;
}

}  // namespace

/// Freeing a message can run its sender's code, which may send, so none is freed under the lock.
struct Network::Packet {
  Rank from;
  Deadline due;
  /// Is empty for the news that the sender is lost.
  std::optional<Message> message;
};

struct Network::Inbox {
  /// In the order of their sending.
  std::list<Packet> packets;
  /// The peers from which nothing more can be sent.
  std::set<Rank> lost;
  std::condition_variable changed;
  detail::Transport::Receiver* receiver = nullptr;
  bool is_delivering = false;
  bool is_closed = false;
};

/// Receives on a thread of its own, and on any thread that polls.
class Network::Endpoint final : public detail::Transport {
 public:
  Endpoint(Network& network, Rank rank) : network_(network), rank_(rank) {}
  ~Endpoint() override { close(); }

  void start(Receiver& receiver) override {
    const Lock lock(network_.mutex_);
    network_.inboxes_[rank_].receiver = &receiver;
    thread_ = std::thread([this] { network_.receive_until_closed(rank_); });
  }

  // An agent's futures and references can outlive the network, but only after this has closed.
  void send(Rank to, Message message) override {
    if (!is_closed_) {
      network_.send(rank_, to, std::move(message));
    }
  }

  void poll() override {
    if (!is_closed_) {
      Lock lock(network_.mutex_);
      network_.deliver_due(rank_, lock);
    }
  }

  void close() override {
    if (!is_closed_.exchange(true)) {
      network_.close(rank_);
      if (thread_.joinable()) {
        thread_.join();
      }
    }
  }

  Traffic traffic() const override { return {}; }

 private:
  Network& network_;
  const Rank rank_;
  std::atomic<bool> is_closed_ = false;
  std::thread thread_;
};

Network::Network(int size, Trace trace)
    : trace_(std::move(trace)),
      inboxes_(size),
      latency_([](const Message&) { return Duration(20); }) {}

Network::~Network() = default;

std::unique_ptr<detail::Transport> Network::transport_of(Rank rank) {
  return std::make_unique<Endpoint>(*this, rank);
}

void Network::set_latency(Latency latency) {
  const Lock lock(mutex_);
  latency_ = std::move(latency);
}

void Network::pause(Filter filter) {
  const Lock lock(mutex_);
  paused_ = std::move(filter);
  for (Inbox& inbox : inboxes_) {
    inbox.changed.notify_all();
  }
}

void Network::cut(Rank a, Rank b) {
  std::list<Message> sent;
  const Lock lock(mutex_);
  for (const auto& [from, to] : {std::pair(a, b), std::pair(b, a)}) {
    Inbox& inbox = inboxes_.at(to);
    if (!inbox.lost.insert(from).second) {
      continue;
    }
    // The sender may free its memory as soon as it has lost the receiver.
    for (Packet& packet : inbox.packets) {
      if (packet.from == from) {
        sent.push_back(std::exchange(*packet.message, as_received(*packet.message)));
      }
    }
    inbox.packets.push_back({from, Clock::now() + latency_({}), std::nullopt});
    inbox.changed.notify_all();
  }
}

void Network::cut_off(Rank rank) {
  for (Rank peer = 0; peer < std::ssize(inboxes_); ++peer) {
    if (peer != rank) {
      cut(rank, peer);
    }
  }
}

bool Network::is_closed() const {
  const Lock lock(mutex_);
  return std::ranges::all_of(inboxes_, &Inbox::is_closed);
}

uint64_t Network::fingerprint() const {
  const Lock lock(mutex_);
  return fingerprint_;
}

bool Network::is_cut(Rank a, Rank b) const {
  const Lock lock(mutex_);
  return inboxes_.at(a).lost.contains(b);
}

bool Network::has_cuts() const {
  const Lock lock(mutex_);
  return std::ranges::any_of(inboxes_, [](const Inbox& inbox) { return !inbox.lost.empty(); });
}

void Network::send(Rank from, Rank to, Message message) {
  const Lock lock(mutex_);
  if (Inbox& inbox = inboxes_.at(to); !inbox.lost.contains(from)) {
    const Deadline due = Clock::now() + latency_(message);
    inbox.packets.push_back({from, due, std::move(message)});
    inbox.changed.notify_all();
  }
}

void Network::close(Rank rank) {
  cut_off(rank);
  Inbox& inbox = inboxes_[rank];
  Lock lock(mutex_);
  inbox.is_closed = true;
  inbox.changed.notify_all();
  inbox.changed.wait(lock, [&] { return !inbox.is_delivering; });
}

void Network::receive_until_closed(Rank rank) {
  c10::setThreadName("simulated-io");
  Inbox& inbox = inboxes_[rank];
  Lock lock(mutex_);
  for (Deadline next = deliver_due(rank, lock); !inbox.is_closed; next = deliver_due(rank, lock)) {
    if (next == detail::kNoDeadline) {
      inbox.changed.wait(lock);
    } else {
      inbox.changed.wait_until(lock, next);
    }
  }
}

/// Returns when the next packet is due.
Deadline Network::deliver_due(Rank rank, Lock& lock) {
  Inbox& inbox = inboxes_[rank];
  while (!inbox.is_closed && !inbox.is_delivering) {
    auto first = inbox.packets.end();
    std::set<std::pair<Rank, uint64_t>> lanes_seen;
    for (auto packet = inbox.packets.begin(); packet != inbox.packets.end(); ++packet) {
      const std::optional<Message>& message = packet->message;
      const uint64_t lane = message ? message->header.lane : 0;
      if ((lane == 0 || lanes_seen.emplace(packet->from, lane).second) &&
          !(message && paused_ && paused_(packet->from, rank, *message)) &&
          (first == inbox.packets.end() || packet->due < first->due)) {
        first = packet;
      }
    }
    if (first == inbox.packets.end() || first->due > Clock::now()) {
      return first == inbox.packets.end() ? detail::kNoDeadline : first->due;
    }

    Packet packet = std::move(*first);
    inbox.packets.erase(first);
    std::optional<Message> received;
    if (packet.message) {
      received = as_received(*packet.message);
    } else {
      inbox.packets.remove_if([&](const Packet& later) { return later.from == packet.from; });
    }
    record(rank, packet);
    inbox.is_delivering = true;
    lock.unlock();
    packet.message.reset();
    if (received) {
      inbox.receiver->on_message(packet.from, std::move(*received));
    } else {
      inbox.receiver->on_peer_lost(packet.from, "its connection was cut");
    }
    lock.lock();
    inbox.is_delivering = false;
    inbox.changed.notify_all();
  }
  return detail::kNoDeadline;
}

void Network::record(Rank to, const Packet& packet) {
  const Message loss;
  const Message& message = packet.message ? *packet.message : loss;
  const detail::Header& header = message.header;
  // Ids and bodies are left out, since some hold counters that the whole process shares.
  fold(fingerprint_, packet.from * inboxes_.size() + to);
  fold(fingerprint_, static_cast<uint64_t>(header.service) << 8U | header.kind);
  if (trace_ == nullptr) {
    return;
  }
  std::ostringstream line;
  line << "worker" << to << (packet.message ? " receives from" : " loses") << " worker"
       << packet.from;
  if (packet.message) {
    line << ": service " << static_cast<int>(header.service) << ", kind "
         << static_cast<int>(header.kind) << ", id " << header.id << ", lane " << header.lane
         << ", " << message.total_bytes() << " bytes";
  }
  trace_(line.str());
}

}  // namespace tensorcall::test
