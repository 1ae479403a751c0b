#pragma once

#include <atomic>
#include <cmath>
#include <list>
#include <mutex>
#include <poll.h>
#include <random>
#include <sys/socket.h>
#include <thread>

#include <tensorcall/base/socket.h>
#include <tensorcall/rpc/start.h>
#include <tensorcall/transport/rendezvous/addressing.h>

#include "support/sanitized.h"

namespace tensorcall::test {

/// Stands between the members of a dynamic group in this process, and harms each connection once,
/// after a random time or number of bytes.
///
/// `mutex_` guards the doors. The rest is its thread's.
class Proxy {
 public:
  enum class Harm : uint8_t { Reset, Flip, Replay };

  explicit Proxy(Harm harm) : harm_(harm) {}

  /// A `Setup::wrap` that makes the worker dial its peers through this.
  detail::TransportWrapper wrapper() {
    return [this](std::unique_ptr<detail::Transport> inner) {
      return std::make_unique<Rerouted>(*this, std::move(inner));
    };
  }

  /// How many connections it has harmed.
  int harmed() const { return harmed_; }
  void make_peace() { is_peaceful_ = true; }

 private:
  using Descriptor = detail::Descriptor;
  using Clock = detail::Clock;

  struct Rerouted final : detail::Transport {
    Rerouted(Proxy& owner, std::unique_ptr<Transport> transport)
        : proxy(owner), inner(std::move(transport)) {}

    void add_peer(detail::Rank peer, const detail::Contact& contact) override {
      inner->add_peer(peer, {contact.name, proxy.open_door(contact.endpoint), contact.network});
    }
    void start(Receiver& receiver) override { inner->start(receiver); }
    void drop_peer(detail::Rank peer, const std::string& cause) override {
      inner->drop_peer(peer, cause);
    }
    void send(detail::Rank to, detail::Message message) override {
      inner->send(to, std::move(message));
    }
    void begin_polling() override { inner->begin_polling(); }
    void poll() override { inner->poll(); }
    void end_polling(detail::AfterPolling next) override { inner->end_polling(next); }
    void close() override { inner->close(); }
    Traffic traffic() const override { return inner->traffic(); }

    Proxy& proxy;
    std::unique_ptr<Transport> inner;
  };

  struct Door {
    Descriptor listener;
    detail::Endpoint target;
  };
  struct Relay {
    std::array<Descriptor, 2> ends;
    /// What each end is yet to be sent.
    std::array<std::string, 2> unsent;
    int64_t bytes_until_harm;
    Clock::time_point expiry;
    int64_t bytes_passed = 0;
  };

  detail::Endpoint open_door(const detail::Endpoint& target) {
    const std::scoped_lock lock(mutex_);
    return detail::local_endpoint(
        doors_.emplace_back(Door{detail::listen_on({"127.0.0.1", 0}), target}).listener);
  }

  void run(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::vector<pollfd> watched;
      for (const std::scoped_lock lock(mutex_); const Door& door : doors_) {
        admit(door);
        watched.push_back({door.listener.get(), POLLIN, 0});
      }
      relays_.remove_if([this](Relay& relay) { return !forward(relay); });
      for (const Relay& relay : relays_) {
        for (const size_t end : {0, 1}) {
          const int events = (relay.unsent[1 - end].empty() ? POLLIN : 0) |
                             (relay.unsent[end].empty() ? 0 : POLLOUT);
          watched.push_back({relay.ends[end].get(), static_cast<short>(events), 0});
        }
      }
      ::poll(watched.data(), watched.size(), 1);
    }
  }

  void admit(const Door& door) {
    if (Descriptor near = detail::accept_from(door.listener)) {
      // A reset may come in the handshake. Handshakes that keep being damaged rightly lose the
      // peer.
      const double least = harm_ == Harm::Reset ? 7 : 12;
      const auto bytes =
          static_cast<int64_t>(std::exp2(std::uniform_real_distribution(least, 22.0)(random_)));
      // Most lives must outlast a handshake, which a sanitizer slows down.
      const auto life = std::chrono::microseconds(random_() % (kSanitized ? 400'000 : 20'000));
      if (Descriptor far = detail::try_connecting(door.target)) {
        relays_.push_back({{std::move(near), std::move(far)},
                           {},
                           bytes,
                           harm_ == Harm::Reset ? Clock::now() + life : detail::kNoDeadline});
      }
    }
  }

  /// Returns whether the relay goes on.
  bool forward(Relay& relay) {
    for (const size_t to : {0, 1}) {
      std::string& bytes = relay.unsent[to];
      if (bytes.empty()) {
        const ssize_t size = ::recv(relay.ends[1 - to].get(), buffer_.data(), buffer_.size(), 0);
        if (size == 0 || (size < 0 && errno != EAGAIN)) {
          return false;
        }
        bytes.assign(buffer_.data(), std::max<ssize_t>(size, 0));
        if (!is_peaceful_ &&
            (relay.bytes_passed + std::ssize(bytes) > relay.bytes_until_harm ||
             Clock::now() >= relay.expiry) &&
            !do_harm(relay, to)) {
          return false;
        }
        relay.bytes_passed += std::ssize(bytes);
      }
      if (!bytes.empty()) {
        const ssize_t size = ::send(relay.ends[to].get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
        if (size < 0 && errno != EAGAIN) {
          return false;
        }
        bytes.erase(0, std::max<ssize_t>(size, 0));
      }
    }
    return true;
  }

  bool do_harm(Relay& relay, size_t to) {
    ++harmed_;
    relay.bytes_until_harm = INT64_MAX;
    std::string& bytes = relay.unsent[to];
    if (harm_ == Harm::Flip) {
      bytes[random_() % bytes.size()] ^= 1;
    } else if (harm_ == Harm::Replay) {
      bytes += bytes;
    } else {
      // A part of what was under way still arrives, and one end may never hear of the reset.
      ::send(relay.ends[to].get(), bytes.data(), random_() % (bytes.size() + 1), MSG_NOSIGNAL);
      const linger at_once{1, 0};
      for (const Descriptor& end : relay.ends) {
        ::setsockopt(end.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
      }
      // A dialer that is left in its handshake would rely on keepalives, which this host answers.
      if (random_() % 4 == 0) {
        abandoned_.push_back(std::move(relay.ends[relay.bytes_passed > 2000 ? random_() % 2 : 1]));
      }
      return false;
    }
    return true;
  }

  const Harm harm_;
  std::atomic<int> harmed_ = 0;
  std::atomic<bool> is_peaceful_ = false;
  std::mutex mutex_;
  std::list<Door> doors_;
  std::list<Relay> relays_;
  std::vector<Descriptor> abandoned_;
  std::string buffer_ = std::string(size_t{256} << 10U, '\0');
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

}  // namespace tensorcall::test
