#pragma once

#include <memory>

#include <tensorcall/transport/bulk/buffer_pool.h>
#include <tensorcall/transport/rendezvous/directory.h>
#include <tensorcall/transport/rendezvous/rendezvous.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

struct ConnectedBackend {
  std::unique_ptr<Transport> transport;
  Backend backend = Backend::Auto;
  /// Where this worker is asked for its status, and by rank where a fixed group's members are.
  Descriptor status_socket = {};
  std::vector<Endpoint> status_endpoints = {};
  /// Where no listener has that socket's port number, this does. Otherwise the system could give
  /// the number to another job's store, whose status is asked for at the same one.
  Descriptor status_port_holder = {};
};

/// Agrees with the group on a backend, and makes this worker's transport. Every rank must call it.
ConnectedBackend connect(Rendezvous& rendezvous, const TransportConfig& config);

/// Connects a dynamic group's member, whose transport knows no peer yet.
ConnectedBackend connect(Directory& directory, const TransportConfig& config);

}  // namespace tensorcall::detail
