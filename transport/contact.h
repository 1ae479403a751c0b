#pragma once

#include <string>

#include <tensorcall/transport/group_config.h>
#include <tensorcall/transport/socket.h>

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
};

inline Station open_station(const GroupConfig& group, const std::string& address) {
  Descriptor listener = listen_on(PortLease(address, group.addressing.port_range).endpoint);
  Contact contact{group.name, local_endpoint(listener), network_identity()};
  return {std::move(listener), std::move(contact)};
}

}  // namespace tensorcall::detail
