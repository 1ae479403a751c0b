#include <algorithm>
#include <system_error>

#include <tensorcall/base/socket.h>
#include <tensorcall/transport/connection/port.h>

namespace tensorcall::detail {
namespace {

// TCP repeats a lost request to connect only after seconds, so further attempts start beside it.
constexpr Duration kDialInterval = std::chrono::milliseconds(200);
constexpr size_t kMostDialAttempts = 5;
// One damaged packet can fail a handshake. This many in a row mean that another has the port.
constexpr int kMostFailedHandshakes = 3;

}  // namespace

Port::Port(EventLoop& loop, Credentials credentials, Descriptor listener, Config config)
    : loop_(loop), credentials_(std::move(credentials)), config_(std::move(config)) {
  loop_.post([this, socket = std::make_shared<Descriptor>(std::move(listener))] {
    listener_.emplace(
        loop_, credentials_, std::move(*socket),
        Listener::Config{config_.most_strangers, std::bind_front(&Port::hand_out, this),
                         [this](Rank peer) { return dropped_.contains(peer); }});
  });
}

void Port::post(EventLoop::Task step) {
  loop_.post([this, step = std::move(step)] {
    if (listener_) {
      step();
    }
  });
}

void Port::add_peer(Rank peer, Endpoint endpoint) {
  post([this, peer, endpoint = std::move(endpoint)] {
    endpoints_[peer] = endpoint;
    listener_->set_most_pending(config_.most_strangers + endpoints_.size());
  });
}

void Port::dial(Rank peer, uint32_t purpose, uint64_t broken) {
  post([this, key = Key(peer, purpose), broken] {
    if (dropped_.contains(key.first)) {
      return;
    }
    // A later connection may be on its way to the caller, and another would only replace it.
    if (Route& route = routes_[key]; route.generation <= broken && !route.is_wanted) {
      route.is_wanted = true;
      route.timer.emplace(loop_, [this, key] { try_dialing(key); });
      try_dialing(key);
    }
  });
}

void Port::try_dialing(const Key& key) {
  Route& route = routes_.at(key);
  // A damaged handshake may never end, and one with a busy peer may take long.
  const Clock::time_point too_old =
      Clock::now() - config_.patience * (2 + route.stalled_handshakes);
  route.stalled_handshakes += static_cast<int>(route.attempts.remove_if(
      [&](const auto& attempt) { return attempt.is_connected() && attempt.started() < too_old; }));
  if (route.is_wanted) {
    route.timer->start(kDialInterval);
  }
  // One that is connected gets its time, since the peer may have taken it already.
  if (!route.is_wanted || std::ranges::any_of(route.attempts, &PendingConnection::is_connected)) {
    route.attempts.remove_if([](const auto& attempt) { return !attempt.is_connected(); });
    return;
  }
  const auto endpoint = endpoints_.find(key.first);
  if (endpoint == endpoints_.end()) {
    return;  // It is a newcomer that has yet to introduce itself.
  }
  if (route.attempts.size() == kMostDialAttempts) {
    route.attempts.pop_front();
  }
  try {
    Descriptor socket = start_connecting(endpoint->second);
    limit_silence(socket, config_.patience, /*even_if_idle=*/true);
    route.attempts.emplace_back(
        loop_, std::move(socket),
        Handshake(credentials_,
                  Handshake::AsDialer{key.first, key.second, listener_->next_serial()}),
        [this, key](PendingConnection& done, std::shared_ptr<Connection> connection,
                    const std::exception_ptr& error) {
          routes_.at(key).attempts.remove_if([&](const auto& other) { return &other == &done; });
          on_dialed(key, std::move(connection), error);
        });
  } catch (const std::exception&) {
    on_dialed(key, nullptr, std::current_exception());
  }
}

void Port::on_dialed(const Key& key, std::shared_ptr<Connection> connection,
                     const std::exception_ptr& error) {
  Route& route = routes_.at(key);
  if (connection) {
    hand_out(std::move(connection));
  }
  if (!route.is_wanted) {
    return;
  }
  route.pause = std::min<Duration>(2 * route.pause + std::chrono::milliseconds(1), kDialInterval);
  route.timer->start(route.pause);
  if (!error) {
    return;
  }
  std::string cause = Failure::thrown(error).message;
  bool is_final = false;
  try {
    std::rethrow_exception(error);
  } catch (const HandshakeRefused&) {
    is_final = true;
  } catch (const ProtocolError&) {
    is_final = ++route.failed_handshakes >= kMostFailedHandshakes;
  } catch (const std::system_error& failure) {
    is_final = failure.code() == std::errc::connection_refused;
    // The worker has closed its port, and with it whatever connection the two have had.
    cause =
        is_final && route.generation != 0 ? "it closed the connection" : failure.code().message();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next attempt may work.
  }
  route.is_wanted = !is_final;
  config_.on_dial_failed(key.first, cause, is_final);
}

void Port::hand_out(std::shared_ptr<Connection> connection) {
  const Terms& terms = connection->terms();
  Route& route = routes_[{terms.peer, terms.purpose}];
  if (terms.generation > route.generation) {
    route.generation = terms.generation;
    route.is_wanted = false;
    route.failed_handshakes = route.stalled_handshakes = 0;
    route.pause = {};
    limit_silence(connection->socket(), config_.patience, /*even_if_idle=*/false);
    connection->limit_waits_to(config_.patience);
    config_.on_connection(std::move(connection));
  }
}

void Port::drop(Rank peer) {
  post([this, peer] {
    dropped_.insert(peer);
    endpoints_.erase(peer);
    listener_->set_most_pending(config_.most_strangers + endpoints_.size());
    routes_.erase(routes_.lower_bound({peer, 0}), routes_.lower_bound({peer + 1, 0}));
  });
}

void Port::close() {
  post([this] {
    listener_.reset();
    routes_.clear();
  });
  loop_.finish_tasks();
}

}  // namespace tensorcall::detail
