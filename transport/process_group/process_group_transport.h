#pragma once

#include <memory>

#include <tensorcall/rpc/connect.h>

namespace c10d {
class Backend;
}

namespace tensorcall::detail {

/// The ProcessGroup backend, over a c10d backend that nothing else sends or receives on.
std::unique_ptr<Transport> make_process_group_transport(c10::intrusive_ptr<c10d::Backend> backend,
                                                        const TransportConfig& config);

/// The same over a Gloo group of its own. Every rank of the rendezvous must call this.
std::unique_ptr<Transport> make_gloo_transport(Rendezvous& rendezvous,
                                               const TransportConfig& config);

}  // namespace tensorcall::detail
