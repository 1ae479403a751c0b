#pragma once

#include <memory>

#include <tensorcall/transport/rendezvous/rendezvous.h>
#include <tensorcall/transport/transport.h>

namespace c10d {
class Backend;
}

namespace tensorcall::detail {

/// The ProcessGroup backend, over a c10d backend that nothing else sends or receives on.
std::unique_ptr<Transport> make_process_group_transport(c10::intrusive_ptr<c10d::Backend> backend,
                                                        const TransportConfig& config,
                                                        const std::string& job,
                                                        const Signer& signer);

/// Makes that transport over a Gloo group of its own. Every rank of the rendezvous must call this.
std::unique_ptr<Transport> make_gloo_transport(Rendezvous& rendezvous,
                                               const TransportConfig& config);

/// Returns the members of a group that is connected already, as a rendezvous would have. All
/// ranks must call this.
std::vector<Member> meet_over(c10d::Backend& group, const std::string& name, Duration timeout);

}  // namespace tensorcall::detail
