#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tensorcall/base/system.h>

// The POSIX networking calls. Failures are std::system_error.

namespace tensorcall::detail {

struct Endpoint {
  std::string address;  // Numeric, without brackets.
  uint16_t port = 0;

  bool is_ipv6() const { return address.find(':') != std::string::npos; }
  /// "127.0.0.1:80" or "[::1]:80".
  std::string to_string() const;
};

struct InterfaceAddress {
  std::string interface_name;
  std::string address;
  bool has_carrier;
};

/// Nothing unless the text is a number from 1 to 65535.
std::optional<uint16_t> parse_port(std::string_view text);

/// The numeric addresses of a host, IPv4 first. None if the name does not resolve.
std::vector<std::string> resolve(const std::string& host);
bool is_loopback(const std::string& address);
/// The address of this host from which `remote` is reached. Sends nothing.
std::string local_address_towards(const std::string& remote);
/// The addresses of the interfaces that are up, IPv4 first, without link-local ones.
std::vector<InterfaceAddress> interface_addresses();
std::string host_name();
/// Equal for two processes exactly when they share a loopback interface.
std::string network_identity();

/// A socket that holds a port without listening, so another may listen there. Port 0 picks one.
Descriptor bind_to(const Endpoint& endpoint);
/// The same, listening and non-blocking.
Descriptor listen_on(const Endpoint& endpoint);
/// It conflicts with any other on that port, unless both are `shared`.
Descriptor bind_datagram_socket(const Endpoint& endpoint, bool shared = false);
/// It sends to that endpoint, and hears no other.
Descriptor connect_datagram_socket(const Endpoint& endpoint);
Endpoint local_endpoint(const Descriptor& socket);
/// The next waiting connection, or an empty descriptor if there is none.
Descriptor accept_from(const Descriptor& listener);
/// A non-blocking socket that becomes writable, or fails, once the attempt is over.
Descriptor start_connecting(const Endpoint& endpoint);
/// A connection if something accepts one within a second, and otherwise an empty descriptor.
Descriptor try_connecting(const Endpoint& endpoint);
/// Returns when the other end closes or sends, or the time is up.
void wait_for_hangup(const Descriptor& socket, std::chrono::milliseconds time);

}  // namespace tensorcall::detail
