#pragma once

#include <chrono>
#include <string>
#include <vector>

#include <tensorcall/base/endpoint.h>
#include <tensorcall/base/system.h>
#include <tensorcall/base/time.h>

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
/// Whether a socket of this host can be bound to the address.
bool is_own_address(const std::string& address);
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
/// Throws the reason if the attempt of `start_connecting` has failed.
void check_connected(const Descriptor& socket);
/// Whether the connection's other end has a loopback address, or the same as this end.
bool is_from_this_host(const Descriptor& socket);
/// Fails the connection once the other host has acknowledged nothing for this long. Unless it is
/// `even_if_idle`, that counts only while bytes wait to be acknowledged.
void limit_silence(const Descriptor& socket, Duration time, bool even_if_idle);
/// Makes a listener deaf to all requests to connect. Its connections go on.
void ignore_newcomers(const TcpSocket& listener);
/// Returns a connection if one is accepted within a second, and otherwise an empty descriptor.
Descriptor try_connecting(const Endpoint& endpoint);
/// Returns whether the socket became writable, or else readable, before the deadline.
bool wait_for_socket(const Descriptor& socket, bool writable, Deadline deadline);

}  // namespace tensorcall::detail
