#include <system_error>

#include <tensorcall/transport/contact.h>

namespace tensorcall::detail {

Station open_station(const GroupConfig& group, const std::string& address) {
  constexpr int kMostTries = 100;
  for (int tries = 1;; ++tries) {
    PortLease lease(address, group.addressing.port_range);
    Descriptor listener = listen_on(lease.endpoint);
    Contact contact{group.name, local_endpoint(listener), network_identity()};
    try {
      Descriptor status =
          lease.lock ? std::move(lease.lock) : bind_datagram_socket(contact.endpoint);
      return {std::move(listener), std::move(contact), std::move(status)};
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::address_in_use || tries == kMostTries) {
        throw;
      }
    }
  }
}

}  // namespace tensorcall::detail
