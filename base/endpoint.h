#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

struct sockaddr;  // NOLINT(readability-identifier-naming)

namespace tensorcall::detail {

struct Endpoint {
  std::string address;  // Numeric, without brackets.
  uint16_t port = 0;

  bool is_ipv6() const { return address.find(':') != std::string::npos; }
  /// Returns "127.0.0.1:80" or "[::1]:80".
  std::string to_string() const;
  friend bool operator==(const Endpoint&, const Endpoint&) = default;
};

/// Returns nothing unless the text is a number from 1 to 65535.
std::optional<uint16_t> parse_port(std::string_view text);
Endpoint to_endpoint(const sockaddr* address);

/// An open TCP socket, perhaps a library's. IPv4 addresses are plain even on an IPv6 socket.
struct TcpSocket {
  int fd;
  /// The inode tells this socket from a later one that gets the same descriptor.
  uint64_t inode;
  Endpoint local;
  /// The peer's port is 0 unless the socket is connected or connecting.
  Endpoint peer;
  bool is_listening;
};

/// Returns all TCP sockets that this process has open. It finds none if /proc is not mounted.
std::vector<TcpSocket> tcp_sockets();
/// Returns the sockets that are new since an earlier call of `tcp_sockets`.
std::vector<TcpSocket> tcp_sockets_since(const std::vector<TcpSocket>& earlier);

}  // namespace tensorcall::detail
