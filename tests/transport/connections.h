#pragma once

#include <array>
#include <memory>
#include <sys/socket.h>

#include <tensorcall/transport/connection/connection.h>

namespace tensorcall::test {

/// Returns the ends of ranks 0 and 1, whose handshake is done. They are encrypted unless `nearby`.
/// The buffers are so small that more than a few KiB take several writes.
inline std::array<std::shared_ptr<detail::Connection>, 2> connect_pair(bool nearby) {
  using namespace detail;
  std::array<int, 2> sockets{};
  check_call(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, sockets.data()),
             "socketpair");
  const int bytes = 4096;
  for (const int socket : sockets) {
    check_call(::setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes), "setsockopt");
  }
  const std::array ends{std::make_shared<Connection>(Descriptor(sockets[0])),
                        std::make_shared<Connection>(Descriptor(sockets[1]))};
  const Credentials zero{"job", 0, 2, Signer(""), true, nearby ? "here" : ""};
  const Credentials one{"job", 1, 2, Signer(""), true, "here"};
  Handshake dialer(zero, Handshake::AsDialer{.peer = 1, .serial = 1});
  Handshake acceptor(one, Handshake::AsAcceptor{});
  for (bool is_accepted = false; !ends[0]->shake_hands(dialer);) {
    is_accepted = is_accepted || ends[1]->shake_hands(acceptor);
  }
  return ends;
}

}  // namespace tensorcall::test
