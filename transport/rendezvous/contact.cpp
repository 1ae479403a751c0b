#include <system_error>

#include <tensorcall/transport/rendezvous/contact.h>

namespace tensorcall::detail {
namespace {

/// Repeats `bind` while the UDP twin of the port that it picks is taken.
template <class Bind>
auto on_free_twins(Bind bind) {
  constexpr int kMostTries = 100;
  for (int tries = 1;; ++tries) {
    try {
      return bind();
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::address_in_use || tries == kMostTries) {
        throw;
      }
    }
  }
}

}  // namespace

Station open_station(const GroupConfig& group, const std::string& address) {
  return on_free_twins([&] {
    PortLease lease(address, group.addressing.port_range);
    Descriptor listener = listen_on(lease.endpoint);
    Contact contact{group.name, local_endpoint(listener), network_identity()};
    Descriptor status = lease.lock ? std::move(lease.lock) : bind_datagram_socket(contact.endpoint);
    return Station{std::move(listener), std::move(contact), std::move(status)};
  });
}

std::pair<Descriptor, Descriptor> bind_twin_ports(const std::string& address) {
  return on_free_twins([&] {
    Descriptor holder = bind_to({address, 0});
    Descriptor datagrams = bind_datagram_socket(local_endpoint(holder));
    return std::pair(std::move(holder), std::move(datagrams));
  });
}

}  // namespace tensorcall::detail
