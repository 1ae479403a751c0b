#pragma once

#include <memory>

#include <tensorcall/transport/buffer_pool.h>
#include <tensorcall/transport/rendezvous.h>
#include <tensorcall/transport/transport.h>
#include <tensorcall/wire/limits.h>

namespace tensorcall::detail {

struct TensorPipeConfig {
  bool same_host_shortcuts = true;
  bool pipe_everything = false;
  Limits limits;
  std::shared_ptr<BufferPool> buffers;
};

/// The TensorPipe backend: small messages over a control link, large ones through a pipe.
/// Every rank of the rendezvous must call this.
std::unique_ptr<Transport> make_tensorpipe_transport(Rendezvous& rendezvous,
                                                     const TensorPipeConfig& config);

}  // namespace tensorcall::detail
