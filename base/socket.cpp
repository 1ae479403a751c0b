#include <algorithm>
#include <arpa/inet.h>
#include <array>
#include <cerrno>
#include <filesystem>
#include <ifaddrs.h>
#include <linux/filter.h>
#include <memory>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <system_error>
#include <unistd.h>

#include <tensorcall/base/socket.h>

namespace tensorcall::detail {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

AddressList look_up(const std::string& host, uint16_t port, int flags) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  addrinfo* found = nullptr;
  const int status = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  return {status == 0 ? found : nullptr, &::freeaddrinfo};
}

AddressList parse(const Endpoint& endpoint) {
  AddressList parsed = look_up(endpoint.address, endpoint.port, AI_NUMERICHOST);
  if (!parsed) {
    throw std::system_error(EINVAL, std::generic_category(), "address " + endpoint.address);
  }
  return parsed;
}

Descriptor open_socket(const addrinfo& address, int type) {
  return open_withheld("socket", [&] {
    return ::socket(address.ai_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
}

void switch_on(const Descriptor& socket, int level, int option) {
  const int on = 1;
  check_call(::setsockopt(socket.get(), level, option, &on, sizeof on), "setsockopt");
}

Descriptor bound_socket(const Endpoint& endpoint, int type, bool reuses_address) {
  const AddressList address = parse(endpoint);
  Descriptor socket = open_socket(*address, type);
  if (reuses_address) {
    switch_on(socket, SOL_SOCKET, SO_REUSEADDR);
  }
  check_call(::bind(socket.get(), address->ai_addr, address->ai_addrlen), "bind");
  return socket;
}

}  // namespace

std::vector<std::string> resolve(const std::string& host) {
  std::vector<std::string> addresses;
  const AddressList found = look_up(host, 0, 0);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
      if (entry->ai_family == family) {
        addresses.push_back(to_endpoint(entry->ai_addr).address);
      }
    }
  }
  return addresses;
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1" || address.starts_with("::ffff:127.");
}

bool is_own_address(const std::string& address) try {
  bind_to({address, 0});
  return true;
} catch (const std::system_error&) {
  return false;
}

std::string local_address_towards(const std::string& remote) {
  return local_endpoint(connect_datagram_socket({remote, 1})).address;
}

std::vector<InterfaceAddress> interface_addresses() {
  ifaddrs* first = nullptr;
  check_call(::getifaddrs(&first), "getifaddrs");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, &::freeifaddrs);
  std::vector<InterfaceAddress> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == family &&
          (entry->ifa_flags & IFF_UP) != 0) {
        found.push_back({entry->ifa_name, to_endpoint(entry->ifa_addr).address,
                         (entry->ifa_flags & IFF_RUNNING) != 0});
      }
    }
  }
  std::erase_if(found, [](const auto& entry) { return entry.address.starts_with("fe80:"); });
  return found;
}

std::string host_name() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return host.data();
}

std::string network_identity() {
  std::error_code absent;
  return host_name() + boot_id() +
         std::filesystem::read_symlink("/proc/self/ns/net", absent).string();
}

Descriptor bind_to(const Endpoint& endpoint) {
  return bound_socket(endpoint, SOCK_STREAM, /*reuses_address=*/true);
}

Descriptor listen_on(const Endpoint& endpoint) {
  Descriptor socket = bind_to(endpoint);
  check_call(::listen(socket.get(), SOMAXCONN), "listen");
  return socket;
}

Descriptor bind_datagram_socket(const Endpoint& endpoint, bool shared) {
  return bound_socket(endpoint, SOCK_DGRAM, shared);
}

Descriptor connect_datagram_socket(const Endpoint& endpoint) {
  const AddressList address = parse(endpoint);
  Descriptor socket = open_socket(*address, SOCK_DGRAM);
  check_call(::connect(socket.get(), address->ai_addr, address->ai_addrlen), "finding a route");
  return socket;
}

Endpoint local_endpoint(const Descriptor& socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  check_call(::getsockname(socket.get(), address, &size), "getsockname");
  return to_endpoint(address);
}

Descriptor accept_from(const Descriptor& listener) {
  Descriptor socket = open_withheld(
      [&] { return ::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (!socket && (errno == EAGAIN || errno == ECONNABORTED || errno == EINTR)) {
    return {};
  }
  check_call(socket.get(), "accept");
  switch_on(socket, IPPROTO_TCP, TCP_NODELAY);
  return socket;
}

Descriptor start_connecting(const Endpoint& endpoint) {
  const AddressList address = parse(endpoint);
  Descriptor socket = open_socket(*address, SOCK_STREAM);
  switch_on(socket, IPPROTO_TCP, TCP_NODELAY);
  const int result = ::connect(socket.get(), address->ai_addr, address->ai_addrlen);
  if (result < 0 && errno != EINPROGRESS) {
    check_call(result, "connect");
  }
  return socket;
}

void check_connected(const Descriptor& socket) {
  int error = 0;
  socklen_t size = sizeof error;
  check_call(::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size), "getsockopt");
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "connect");
  }
}

bool is_from_this_host(const Descriptor& socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  if (::getpeername(socket.get(), address, &size) != 0) {
    return false;
  }
  const std::string peer = to_endpoint(address).address;
  return is_loopback(peer) || peer == local_endpoint(socket).address;
}

void limit_silence(const Descriptor& socket, Duration time, bool even_if_idle) {
  // A system that lacks one of these only takes longer to notice, so failures do not matter.
  const auto set = [&](int level, int option, int64_t number) {
    const auto value = static_cast<int>(number);
    ::setsockopt(socket.get(), level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, std::chrono::ceil<std::chrono::milliseconds>(time).count());
  set(IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, even_if_idle ? 1 : 0);
}

void ignore_newcomers(const TcpSocket& listener) {
  sock_filter drop_all = BPF_STMT(BPF_RET | BPF_K, 0);
  const sock_fprog program{1, &drop_all};
  // A sandbox may have no filters, and Gloo works without one.
  ::setsockopt(listener.fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program);
}

Descriptor try_connecting(const Endpoint& endpoint) {
  try {
    Descriptor socket = start_connecting(endpoint);
    pollfd attempt{socket.get(), POLLOUT, 0};
    const bool connected = ::poll(&attempt, 1, 1000) == 1 && attempt.revents == POLLOUT;
    // With nobody listening, a socket can be given the very port that it asks for, and meet itself.
    if (connected && local_endpoint(socket) == endpoint) {
      const linger at_once{1, 0};  // TIME-WAIT would keep the port from its owner.
      ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
      return {};
    }
    return connected ? std::move(socket) : Descriptor();
  } catch (const std::system_error&) {
    return {};
  }
}

bool wait_for_socket(const Descriptor& socket, bool writable, Deadline deadline) {
  using std::chrono::milliseconds;
  pollfd watched{socket.get(), static_cast<short>(writable ? POLLOUT : POLLIN), 0};
  do {
    const milliseconds time = std::clamp<milliseconds>(
        std::chrono::ceil<milliseconds>(deadline - Clock::now()), {}, std::chrono::hours(24));
    if (::poll(&watched, 1, static_cast<int>(time.count())) == 1) {
      return true;
    }
  } while (Clock::now() < deadline);
  return false;
}

}  // namespace tensorcall::detail
