#pragma once

#include <memory>
#include <string>
#include <vector>

#include <tensorcall/transport/connect.h>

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

/// In place of a rendezvous: every rank's name, by rank. All ranks must call this.
std::vector<std::string> exchange_names(c10d::Backend& backend, const std::string& name,
                                        Duration timeout);

}  // namespace tensorcall::detail
