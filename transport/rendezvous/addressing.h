#pragma once

#include <optional>
#include <string>
#include <utility>

#include <tensorcall/base/socket.h>
#include <tensorcall/transport/backend.h>

namespace tensorcall::detail {

/// What the user has said about where to listen.
struct Addressing {
  std::optional<std::string> network_interface = {};
  std::optional<std::string> address = {};
  std::optional<PortRange> port_range = {};

  /// Returns the address that was asked for, if any, or throws a UsageError if this host lacks it.
  std::optional<std::string> chosen_address() const;
};

/// Returns an address of this host that others can reach, for when there is no route to go by.
std::string outward_address();

/// Returns the limit on descriptors under which a worker can talk to this many peers at once, and
/// still leaves the program the 1024 that it may count on.
uint64_t descriptors_wanted_for(size_t peers, size_t most_strangers);

/// How to reach a worker of the TensorPipe backend.
struct Contact {
  std::string name;
  Endpoint endpoint;
  /// The worker's `network_identity()`, which tells whether it is on this host.
  std::string network;
};

/// The sockets that a worker listens on, and the contact that tells its peers of them.
struct WorkerSockets {
  Descriptor listener;
  Contact contact;
  /// The UDP port of the same number, where the worker is asked for its status.
  Descriptor status_socket;
};

/// With no range the system picks the port. A range that is full is an OverloadedError.
WorkerSockets open_worker_sockets(const std::string& name, const std::string& address,
                                  const std::optional<PortRange>& range);
/// Binds a TCP port without listening, and the UDP port of its number, for a worker with no links.
std::pair<Descriptor, Descriptor> bind_port_pair(const std::string& address);

}  // namespace tensorcall::detail
