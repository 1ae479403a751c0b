#include <algorithm>
#include <system_error>

#include <tensorcall/base/socket.h>
#include <tensorcall/transport/connection/listener.h>

namespace tensorcall::detail {
namespace {

constexpr std::chrono::seconds kHandshakeTimeout{30};
constexpr std::chrono::milliseconds kPauseForDescriptors{20};
constexpr std::chrono::seconds kPatienceWithoutDescriptors{1};

}  // namespace

PendingConnection::PendingConnection(EventLoop& loop, Descriptor socket, Handshake handshake,
                                     Done done)
    : connection_(std::make_shared<Connection>(std::move(socket))),
      handshake_(std::move(handshake)),
      done_(std::move(done)),
      watch_(loop, connection_->socket(), [this] { on_ready(); }) {
  watch_.want(false, true);
}

void PendingConnection::on_ready() {
  std::exception_ptr error;
  try {
    if (!is_connected_) {
      check_connected(connection_->socket());
      is_connected_ = true;
    }
    if (!connection_->shake_hands(handshake_)) {
      watch_.want(true, false);
      return;
    }
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  watch_.want(false, false);
  std::exchange(done_, nullptr)(*this, error ? nullptr : connection_, error);
}

Listener::Listener(EventLoop& loop, const Credentials& credentials, Descriptor socket,
                   Config config)
    : loop_(loop),
      credentials_(credentials),
      config_(std::move(config)),
      socket_(std::move(socket)),
      watch_(loop, socket_, [this] { accept(); }),
      timer_(loop, [this] { on_time(); }) {
  watch_.want(true, false);
}

// It takes one connection in each round of the loop, so a flood leaves handshakes time to finish.
void Listener::accept() try {
  if (Descriptor socket = accept_from(socket_)) {
    const bool is_local = is_from_this_host(socket);
    pending_.emplace_back(
        loop_, std::move(socket),
        Handshake(credentials_, Handshake::AsAcceptor{next_serial(), is_local, config_.is_dropped}),
        [this](PendingConnection& done, std::shared_ptr<Connection> connection,
               const std::exception_ptr& /*error*/) {
          pending_.remove_if([&](const PendingConnection& other) { return &other == &done; });
          if (connection) {
            config_.on_connection(std::move(connection));
          }
        });
  }
  on_time();
} catch (const std::exception&) {
  // Descriptors have most likely run out. The connection stays queued, and would spin the loop.
  watch_.want(false, false);
  timer_.start(kPauseForDescriptors);
  pending_.remove_if([too_old = Clock::now() - kPatienceWithoutDescriptors](const auto& pending) {
    return pending.is_stranger() && pending.started() < too_old;
  });
}

void Listener::on_time() {
  watch_.want(true, false);
  const Clock::time_point now = Clock::now();
  while (!pending_.empty() && pending_.front().started() + kHandshakeTimeout <= now) {
    pending_.pop_front();
  }
  while (pending_.size() > config_.most_pending) {
    const auto stranger = std::ranges::find_if(pending_, &PendingConnection::is_stranger);
    pending_.erase(stranger != pending_.end() ? stranger : pending_.begin());
  }
  if (!pending_.empty()) {
    timer_.start(std::chrono::ceil<Duration>(pending_.front().started() + kHandshakeTimeout - now));
  }
}

}  // namespace tensorcall::detail
