#pragma once

#include <algorithm>
#include <array>
#include <poll.h>
#include <stdexcept>
#include <string>
#include <sys/socket.h>

#include <tensorcall/base/socket.h>
#include <tensorcall/transport/connection/connection.h>

#include "support/patience.h"

namespace tensorcall::test {

/// A connection from something that is not a worker. It throws if the other end does not react.
class Stranger {
 public:
  explicit Stranger(const detail::Endpoint& endpoint)
      : socket_(detail::start_connecting(endpoint)) {
    await(POLLOUT);
  }

  void send(const std::string& bytes) {
    if (::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes)) {
      throw std::runtime_error("a stranger could not send");
    }
  }

  void finish_sending() const { ::shutdown(socket_.get(), SHUT_WR); }

  /// The result is empty once the other end has hung up.
  std::string read_some() {
    std::array<char, 1024> buffer{};
    await(POLLIN);
    const ssize_t size = ::recv(socket_.get(), buffer.data(), buffer.size(), 0);
    return {buffer.data(), static_cast<size_t>(std::max<ssize_t>(size, 0))};
  }

  /// All that the other end says before it hangs up.
  std::string read_to_end() {
    std::string text;
    for (std::string more = read_some(); !more.empty(); more = read_some()) {
      text += more;
    }
    return text;
  }

  /// Shakes hands as a worker would. Returns why it was turned away, or nothing if it was not.
  std::string try_handshake(const detail::Credentials& credentials, detail::Rank peer) && {
    detail::Connection connection(std::move(socket_));
    detail::Handshake handshake(credentials, detail::Handshake::AsDialer{peer});
    try {
      while (!connection.shake_hands(handshake)) {
        if (!detail::wait_for_socket(connection.socket(), false,
                                     detail::Clock::now() + kPatience)) {
          throw std::runtime_error("a stranger was kept waiting");
        }
      }
      return "";
    } catch (const ProtocolError& error) {
      return error.what();
    }
  }

  bool is_dropped() const {
    pollfd watched{socket_.get(), POLLRDHUP, 0};
    return ::poll(&watched, 1, 0) == 1;
  }

 private:
  void await(short event) {
    pollfd watched{socket_.get(), event, 0};
    if (::poll(&watched, 1, std::chrono::milliseconds(kPatience).count()) != 1) {
      throw std::runtime_error("a stranger was kept waiting");
    }
  }

  detail::Descriptor socket_;
};

}  // namespace tensorcall::test
