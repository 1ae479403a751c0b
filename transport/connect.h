#pragma once

#include <memory>

#include <tensorcall/transport/backend.h>
#include <tensorcall/transport/buffer_pool.h>
#include <tensorcall/transport/directory.h>
#include <tensorcall/transport/rendezvous.h>
#include <tensorcall/transport/transport.h>
#include <tensorcall/wire/limits.h>

namespace tensorcall::detail {

struct TransportConfig {
  Backend backend = Backend::Auto;
  bool same_host_shortcuts = true;
  bool pipe_everything = false;
  Limits limits;
  std::shared_ptr<BufferPool> buffers;
  /// Zero never gives a silent peer up.
  Duration heartbeat_timeout = {};
};

/// Agrees with the group on a backend, and makes this worker's transport. Every rank must call it.
std::unique_ptr<Transport> connect(Rendezvous& rendezvous, const TransportConfig& config);

/// The transport of a dynamic group's member, which knows no peer yet.
std::unique_ptr<Transport> connect(Directory& directory, const TransportConfig& config);

}  // namespace tensorcall::detail
