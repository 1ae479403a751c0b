#pragma once

#include <cstdint>
#include <vector>

#include <tensorcall/base/socket.h>

// The way to find the sockets that a library has opened in this process. socket.cpp defines it.

namespace tensorcall::detail {

/// An IPv4 address is written as one here, even if an IPv6 socket has it.
struct TcpSocket {
  int fd;
  /// Tells it from a later socket that gets the same descriptor.
  uint64_t inode;
  Endpoint local;
  /// Its port is 0 unless the socket is connected or connecting.
  Endpoint peer;
  bool is_listening;
};

/// All that this process has open. It finds none if /proc is not mounted.
std::vector<TcpSocket> tcp_sockets();
/// Those that were not there at an earlier `tcp_sockets`.
std::vector<TcpSocket> tcp_sockets_since(const std::vector<TcpSocket>& earlier);

inline bool operator==(const Endpoint& one, const Endpoint& other) {
  return one.port == other.port && one.address == other.address;
}

}  // namespace tensorcall::detail
