#include <array>
#include <charconv>
#include <filesystem>
#include <netdb.h>
#include <set>
#include <sys/socket.h>
#include <sys/stat.h>
#include <system_error>

#include <tensorcall/base/endpoint.h>

namespace tensorcall::detail {
namespace {

int socket_option(int fd, int option) {
  int value = 0;
  socklen_t size = sizeof value;
  return ::getsockopt(fd, SOL_SOCKET, option, &value, &size) == 0 ? value : 0;
}

Endpoint to_unmapped_endpoint(const sockaddr* address) {
  constexpr std::string_view kMappedPrefix = "::ffff:";
  Endpoint endpoint = to_endpoint(address);
  if (endpoint.address.starts_with(kMappedPrefix)) {
    endpoint.address.erase(0, kMappedPrefix.size());
  }
  return endpoint;
}

std::optional<TcpSocket> tcp_socket_at(int fd) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  struct stat status{};
  if (socket_option(fd, SO_TYPE) != SOCK_STREAM || ::fstat(fd, &status) != 0 ||
      ::getsockname(fd, address, &size) != 0 ||
      (storage.ss_family != AF_INET && storage.ss_family != AF_INET6)) {
    return std::nullopt;
  }
  TcpSocket socket{
      fd, status.st_ino, to_unmapped_endpoint(address), {}, socket_option(fd, SO_ACCEPTCONN) != 0};
  // Unlike getpeername, this answers while the socket is still connecting.
  if (::getsockopt(fd, SOL_SOCKET, SO_PEERNAME, address, &size) == 0) {
    socket.peer = to_unmapped_endpoint(address);
  }
  return socket;
}

}  // namespace

Endpoint to_endpoint(const sockaddr* address) {
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    throw std::system_error(EAFNOSUPPORT, std::generic_category(), "getnameinfo");
  }
  return {host.data(), static_cast<uint16_t>(std::stoi(port.data()))};
}

std::vector<TcpSocket> tcp_sockets() {
  std::vector<TcpSocket> sockets;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end; entry != end;
       entry.increment(error)) {
    if (auto socket = tcp_socket_at(std::stoi(entry->path().filename()))) {
      sockets.push_back(std::move(*socket));
    }
  }
  return sockets;
}

std::vector<TcpSocket> tcp_sockets_since(const std::vector<TcpSocket>& earlier) {
  std::set<uint64_t> known;
  for (const TcpSocket& socket : earlier) {
    known.insert(socket.inode);
  }
  std::vector<TcpSocket> sockets = tcp_sockets();
  std::erase_if(sockets, [&](const TcpSocket& socket) { return known.contains(socket.inode); });
  return sockets;
}

std::string Endpoint::to_string() const {
  return (is_ipv6() ? "[" + address + "]" : address) + ":" + std::to_string(port);
}

std::optional<uint16_t> parse_port(std::string_view text) {
  uint16_t port = 0;
  const char* begin = text.data();
  const char* end = begin + text.size();
  const auto [stop, status] = std::from_chars(begin, end, port);
  return status == std::errc() && stop == end && port != 0 ? std::optional(port) : std::nullopt;
}

}  // namespace tensorcall::detail
