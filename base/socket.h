#pragma once

#include <chrono>
#include <string>
#include <vector>

#include <tensorcall/base/endpoint.h>
#include <tensorcall/base/system.h>

// The POSIX networking calls. Failures are std::system_error.

namespace tensorcall::detail {

struct InterfaceAddress {
  std::string interface_name;
  std::string address;
  bool has_carrier;
};

/// Returns the numeric addresses of a host, IPv4 first, or none if the name does not resolve.
std::vector<std::string> resolve(const std::string& host);
bool is_loopback(const std::string& address);
/// Returns the address of this host from which `remote` is reached. It sends nothing.
std::string local_address_towards(const std::string& remote);
/// Returns the addresses of the interfaces that are up, IPv4 first, without link-local ones.
std::vector<InterfaceAddress> interface_addresses();
std::string host_name();
/// Returns a text that is equal for two processes exactly when they share a loopback interface.
std::string network_identity();

/// Holds a TCP port without listening, so another socket may listen there. Port 0 picks a port.
Descriptor bind_to(const Endpoint& endpoint);
/// Opens a TCP listener that does not block.
Descriptor listen_on(const Endpoint& endpoint);
/// Opens a UDP socket, which conflicts with any other on that port unless both are `shared`.
Descriptor bind_datagram_socket(const Endpoint& endpoint, bool shared = false);
/// Opens a UDP socket that sends to the endpoint, and receives from no other.
Descriptor connect_datagram_socket(const Endpoint& endpoint);
Endpoint local_endpoint(const Descriptor& socket);
/// Returns the next waiting connection, or an empty descriptor if there is none.
Descriptor accept_from(const Descriptor& listener);
/// Returns a non-blocking socket that becomes writable, or fails, once the attempt is over.
Descriptor start_connecting(const Endpoint& endpoint);
/// Returns a connection if one is accepted within a second, and otherwise an empty descriptor.
Descriptor try_connecting(const Endpoint& endpoint);
/// Returns when the other end closes or sends, or the time is up.
void wait_for_hangup(const Descriptor& socket, std::chrono::milliseconds time);

}  // namespace tensorcall::detail
