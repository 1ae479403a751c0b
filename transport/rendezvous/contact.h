#pragma once

#include <string>
#include <utility>

#include <tensorcall/base/socket.h>
#include <tensorcall/transport/rendezvous/group_config.h>

namespace tensorcall::detail {

/// How to reach a worker of the TensorPipe backend.
struct Contact {
  std::string name;
  Endpoint endpoint;
  /// See `network_identity()`.
  std::string network;
};

/// This worker's end: the listener for its control links, and what to tell others of it.
struct Station {
  Descriptor listener;
  Contact contact;
  /// The UDP port of the same number, where the worker is asked for its status.
  Descriptor status_socket;
};

Station open_station(const GroupConfig& group, const std::string& address);
/// For a worker with no station: a TCP port that nothing listens on, and the UDP one of its number.
std::pair<Descriptor, Descriptor> bind_twin_ports(const std::string& address);

}  // namespace tensorcall::detail
