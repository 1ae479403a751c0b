#include <algorithm>
#include <set>
#include <system_error>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/rendezvous/addressing.h>
#include <tensorcall/wire/codec.h>
#include <tensorcall/wire/message.h>

namespace tensorcall::detail {
namespace {

std::string address_of_interface(const std::string& name) {
  std::set<std::string> names;
  for (const InterfaceAddress& entry : interface_addresses()) {
    if (entry.interface_name == name) {
      return entry.address;
    }
    names.insert(entry.interface_name);
  }
  throw UsageError("no network interface named '" + printable(name) +
                   "' is up and has an address; these are: " + join({names.begin(), names.end()}));
}

std::string own_address(const std::string& host) {
  for (const std::string& address : resolve(host)) {
    try {
      listen_on({address, 0});
      if (address != "0.0.0.0" && address != "::") {
        return address;
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): another may do.
    }
  }
  std::vector<std::string> addresses;
  for (const InterfaceAddress& entry : interface_addresses()) {
    addresses.push_back(entry.address);
  }
  throw UsageError("'" + printable(host) + "' is not an address of this host, which has " +
                   join(addresses));
}

/// Repeats `bind` while it picks a TCP port whose number is taken for UDP.
template <class Bind>
auto retry_while_port_is_taken(Bind bind) {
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

std::optional<std::string> Addressing::chosen_address() const {
  if (address && network_interface) {
    throw UsageError("both an address and a network interface are set; choose one");
  }
  if (network_interface) {
    return address_of_interface(*network_interface);
  }
  return address ? std::optional(own_address(*address)) : std::nullopt;
}

std::string outward_address() {
  for (const InterfaceAddress& entry : interface_addresses()) {
    if (entry.has_carrier && !is_loopback(entry.address)) {
      return entry.address;
    }
  }
  throw UsageError("the group spans several hosts, and this one has no connected interface");
}

uint64_t descriptors_wanted_for(size_t peers, size_t most_strangers) {
  // A peer takes a link and a pipe, and for a moment the successor of each. A small group fits
  // beside the program's own, and a limit above 1024 can harm a program that uses `select`.
  constexpr size_t kPerPeer = 4;
  constexpr size_t kMostPeersInUsualLimit = 32;
  return peers <= kMostPeersInUsualLimit
             ? 1024
             : 1024 + kPerPeer * peers + std::min<size_t>(most_strangers, kMaxRanks);
}

WorkerSockets open_worker_sockets(const std::string& name, const std::string& address,
                                  const std::optional<PortRange>& range) {
  const auto sockets_of = [&](Descriptor listener, Descriptor status) {
    Contact contact{name, local_endpoint(listener), network_identity()};
    return WorkerSockets{std::move(listener), std::move(contact), std::move(status)};
  };
  if (!range) {
    return retry_while_port_is_taken([&] {
      Descriptor listener = listen_on({address, 0});
      Descriptor status = bind_datagram_socket(local_endpoint(listener));
      return sockets_of(std::move(listener), std::move(status));
    });
  }
  for (int port = range->first; port <= range->last; ++port) {
    try {
      // Two workers that race to listen at one port could both fail, so the UDP port is a lock.
      Descriptor status = bind_datagram_socket({address, static_cast<uint16_t>(port)});
      Descriptor listener = listen_on(local_endpoint(status));
      return sockets_of(std::move(listener), std::move(status));
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::address_in_use) {
        throw;
      }
    }
  }
  throw OverloadedError("every port from " + std::to_string(range->first) + " to " +
                        std::to_string(range->last) + " is taken on " + address);
}

std::pair<Descriptor, Descriptor> bind_port_pair(const std::string& address) {
  return retry_while_port_is_taken([&] {
    Descriptor holder = bind_to({address, 0});
    Descriptor datagrams = bind_datagram_socket(local_endpoint(holder));
    return std::pair(std::move(holder), std::move(datagrams));
  });
}

}  // namespace tensorcall::detail
