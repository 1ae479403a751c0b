#pragma once

#include <optional>
#include <string>
#include <vector>

#include <tensorcall/base/socket.h>
#include <tensorcall/base/time.h>

// Datagrams over UDP, and over local sockets. A local socket has a name but no file, so it goes
// when its process dies. Only `wait_for_input` blocks. Failures are std::system_error.

namespace tensorcall::detail {

struct Datagram {
  std::string bytes;
  /// The sender's address, as the bytes of a `sockaddr`.
  std::string sender;
  bool is_local = false;
  /// This is false on UDP, since only a local socket knows its sender's user.
  bool is_from_this_user = false;
};

/// Opens a local socket under this name. The system picks a name if it is empty.
Descriptor bind_local_socket(const std::string& name);
Descriptor connect_local_socket(const std::string& name);
/// Returns the sorted names of this host's local sockets that start with `prefix`.
std::vector<std::string> local_socket_names(const std::string& prefix);

/// Returns a waiting datagram, if any. A connected socket throws once it learns its peer is gone.
std::optional<Datagram> receive_datagram(const Descriptor& socket, size_t most_bytes);
/// The first needs a connected socket. Both drop a datagram if there is no room, as a network does.
void send_datagram(const Descriptor& socket, const std::string& bytes);
void reply_to(const Descriptor& socket, const Datagram& received, const std::string& bytes);

/// Returns the indexes of the sockets with input or an error. It may return early with none.
std::vector<size_t> wait_for_input(const std::vector<const Descriptor*>& sockets,
                                   Deadline deadline);

}  // namespace tensorcall::detail
