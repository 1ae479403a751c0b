#pragma once

#include <optional>
#include <string>
#include <vector>

#include <tensorcall/base/socket.h>
#include <tensorcall/base/time.h>

// Datagrams over UDP, and over local sockets. Those have a name but no file, so nothing is left of
// one when its process dies. Nothing blocks but the wait. Failures are std::system_error.

namespace tensorcall::detail {

struct Datagram {
  std::string bytes;
  /// A `sockaddr`.
  std::string sender;
  bool is_local = false;
  /// Only a local socket can tell.
  bool is_from_this_user = false;
};

/// With an empty name, the system picks one.
Descriptor bind_local_socket(const std::string& name);
Descriptor connect_local_socket(const std::string& name);
/// Those on this host that start so, sorted.
std::vector<std::string> local_socket_names(const std::string& prefix);

/// Nothing if none is waiting. A connected socket throws once it learns that its peer is not there.
std::optional<Datagram> receive_datagram(const Descriptor& socket, size_t most_bytes);
/// On a connected socket. These two drop what there is no room for, as a network would.
void send_datagram(const Descriptor& socket, const std::string& bytes);
void reply_to(const Descriptor& socket, const Datagram& received, const std::string& bytes);

/// The indexes of those that have input or an error. It may return none before the deadline.
std::vector<size_t> wait_for_input(const std::vector<const Descriptor*>& sockets,
                                   Deadline deadline);

}  // namespace tensorcall::detail
