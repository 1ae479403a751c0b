#pragma once

#include <memory>
#include <optional>
#include <string>

#include <tensorcall/transport/rendezvous/group_config.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

/// Returns why this worker cannot use TensorPipe, if it cannot.
std::optional<std::string> tensorpipe_obstacle();

/// The TensorPipe backend: small messages over a control link, large ones through a pipe.
/// It reaches the peers that are then added to it.
std::unique_ptr<Transport> make_tensorpipe_transport(const GroupConfig& group,
                                                     const TransportConfig& config,
                                                     const std::string& job, Rank self,
                                                     WorkerSockets sockets);

}  // namespace tensorcall::detail
