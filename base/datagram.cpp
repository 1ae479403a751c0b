#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <poll.h>
#include <set>
#include <sys/socket.h>
#include <sys/un.h>

#include <tensorcall/base/datagram.h>

namespace tensorcall::detail {
namespace {

/// Calls `bind` or `connect` with a name in Linux's abstract namespace.
template <class Action>
int at_local_name(Action action, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  const size_t size = offsetof(sockaddr_un, sun_path) + (name.empty() ? 0 : 1 + length);
  return action(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                static_cast<socklen_t>(size));
}

bool must_wait(ssize_t result) {
  return result < 0 && (errno == EAGAIN || errno == EINTR || errno == ENOBUFS);
}

void send_to(const Descriptor& socket, const std::string& bytes, const std::string& address) {
  const ssize_t result =
      ::sendto(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL,
               address.empty() ? nullptr : reinterpret_cast<const sockaddr*>(address.data()),
               static_cast<socklen_t>(address.size()));
  if (!must_wait(result)) {
    check_call(static_cast<int>(result), "send");
  }
}

}  // namespace

Descriptor bind_local_socket(const std::string& name) {
  Descriptor socket = open_withheld(
      "socket", [] { return ::socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  const int on = 1;
  check_call(::setsockopt(socket.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof on), "setsockopt");
  check_call(at_local_name(::bind, socket, name), "bind");
  return socket;
}

Descriptor connect_local_socket(const std::string& name) {
  Descriptor socket = bind_local_socket("");
  check_call(at_local_name(::connect, socket, name), "connect");
  return socket;
}

std::vector<std::string> local_socket_names(const std::string& prefix) {
  std::set<std::string> names;
  std::ifstream table("/proc/net/unix");
  for (std::string line; std::getline(table, line);) {
    if (const size_t at = line.find(" @" + prefix); at != std::string::npos) {
      names.insert(line.substr(at + 2));
    }
  }
  return {names.begin(), names.end()};
}

std::optional<Datagram> receive_datagram(const Descriptor& socket, size_t most_bytes) {
  Datagram datagram{std::string(most_bytes, '\0'), {}};
  sockaddr_storage sender{};
  iovec space{datagram.bytes.data(), most_bytes};
  // Room for the sender's identity alone, so that it cannot hand over descriptors.
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred))> control{};
  msghdr message{};
  message.msg_name = &sender;
  message.msg_namelen = sizeof sender;
  message.msg_iov = &space;
  message.msg_iovlen = 1;
  message.msg_control = control.data();
  message.msg_controllen = control.size();
  const ssize_t size = ::recvmsg(socket.get(), &message, 0);
  if (must_wait(size)) {
    return std::nullopt;
  }
  datagram.bytes.resize(static_cast<size_t>(check_call(static_cast<int>(size), "receive")));
  datagram.sender.assign(reinterpret_cast<const char*>(&sender), message.msg_namelen);
  if (const cmsghdr* part = CMSG_FIRSTHDR(&message);
      part != nullptr && part->cmsg_level == SOL_SOCKET && part->cmsg_type == SCM_CREDENTIALS) {
    ucred identity{};
    std::memcpy(&identity, CMSG_DATA(part), sizeof identity);
    datagram.is_local = true;
    datagram.is_from_this_user = identity.uid == user_id();
  }
  return datagram;
}

void send_datagram(const Descriptor& socket, const std::string& bytes) {
  send_to(socket, bytes, {});
}

void reply_to(const Descriptor& socket, const Datagram& received, const std::string& bytes) {
  send_to(socket, bytes, received.sender);
}

std::vector<size_t> wait_for_input(const std::vector<const Descriptor*>& sockets,
                                   Deadline deadline) {
  using std::chrono::milliseconds;
  std::vector<pollfd> watched;
  watched.reserve(sockets.size());
  for (const Descriptor* socket : sockets) {
    watched.push_back({socket->get(), POLLIN, 0});
  }
  const milliseconds time = std::clamp<milliseconds>(
      std::chrono::ceil<milliseconds>(deadline - Clock::now()), {}, std::chrono::hours(24));
  ::poll(watched.data(), watched.size(), static_cast<int>(time.count()));
  std::vector<size_t> ready;
  for (size_t i = 0; i < watched.size(); ++i) {
    if (watched[i].revents != 0) {
      ready.push_back(i);
    }
  }
  return ready;
}

}  // namespace tensorcall::detail
