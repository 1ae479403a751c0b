#pragma once

#include <optional>
#include <string>

#include <tensorcall/base/socket.h>
#include <tensorcall/transport/backend.h>

namespace tensorcall::detail {

/// What the user has said about where to listen.
struct Addressing {
  std::optional<std::string> network_interface = {};
  std::optional<std::string> address = {};
  std::optional<PortRange> port_range = {};

  /// The address that was asked for, if any. Throws a UsageError if this host does not have it.
  std::optional<std::string> chosen_address() const;
};

/// An address of this host that others can reach, for when there is no route to go by.
std::string outward_address();

/// A port that is free, and that no other worker on this host picks while this lives.
struct PortLease {
  /// Port 0, for the system to pick, if there is no range. If all are taken, an OverloadedError.
  PortLease(const std::string& address, const std::optional<PortRange>& range);

  Endpoint endpoint;
  Descriptor lock;
};

}  // namespace tensorcall::detail
