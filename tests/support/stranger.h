#pragma once

#include <algorithm>
#include <array>
#include <poll.h>
#include <stdexcept>
#include <string>
#include <sys/socket.h>

#include <tensorcall/base/socket.h>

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

  /// All that the other end says before it hangs up.
  std::string read_to_end() {
    std::string text;
    std::array<char, 1024> buffer{};
    for (ssize_t size = 1; size > 0;) {
      await(POLLIN);
      size = ::recv(socket_.get(), buffer.data(), buffer.size(), 0);
      text.append(buffer.data(), std::max<ssize_t>(size, 0));
    }
    return text;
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
