#pragma once

#include <memory>
#include <optional>
#include <string>

#include <tensorcall/transport/connect.h>

namespace tensorcall::detail {

/// Why this worker cannot use TensorPipe, if it cannot.
std::optional<std::string> tensorpipe_obstacle();

/// The TensorPipe backend: small messages over a control link, large ones through a pipe.
/// Every rank of the rendezvous must call this.
std::unique_ptr<Transport> make_tensorpipe_transport(Rendezvous& rendezvous,
                                                     const TransportConfig& config);

}  // namespace tensorcall::detail
