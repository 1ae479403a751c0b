#include <cerrno>
#include <fcntl.h>
#include <list>
#include <map>
#include <pthread.h>
#include <set>
#include <sys/stat.h>
#include <tuple>
#include <unistd.h>

#include <tensorcall/base/fork.h>

namespace tensorcall::detail {
namespace {

constinit std::mutex fork_mutex;
constinit std::atomic<uint64_t> forks = 0;

using FileId = std::pair<dev_t, ino_t>;

FileId file_at(int fd) {
  struct stat status{};
  ::fstat(fd, &status);
  return {status.st_dev, status.st_ino};
}

enum class SocketEnd : uint8_t { Local, Peer };
using SocketRule = std::tuple<SocketEnd, uint16_t, std::string>;

/// A listener on every interface has an empty address here.
SocketRule rule_for(SocketEnd end, const Endpoint& endpoint) {
  return {end, endpoint.port,
          endpoint.address == "0.0.0.0" || endpoint.address == "::" ? "" : endpoint.address};
}

/// What children of this process must not have. `fork_mutex` guards it.
struct Withheld {
  /// A library closes its sockets without telling, so a number counts only while it has this file.
  std::map<int, FileId> descriptors;
  std::multiset<SocketRule> socket_rules;
  std::list<std::function<void()>> actions;

  bool has_rule_for(const TcpSocket& socket) const {
    return socket_rules.contains(rule_for(SocketEnd::Local, socket.local)) ||
           socket_rules.contains(rule_for(SocketEnd::Local, {"", socket.local.port})) ||
           socket_rules.contains(rule_for(SocketEnd::Peer, socket.peer));
  }
};

void replace_by_null(const Withheld& withheld) {
  std::set<int> numbers;
  for (const auto& [fd, file] : withheld.descriptors) {
    if (file_at(fd) == file) {
      numbers.insert(fd);
    }
  }
  if (!numbers.empty()) {
    // The steps below need a free descriptor, and there may be no other.
    ::close(*numbers.begin());
  }
  if (!withheld.socket_rules.empty()) {
    for (const TcpSocket& socket : tcp_sockets()) {
      if (withheld.has_rule_for(socket)) {
        numbers.insert(socket.fd);
      }
    }
  }
  if (numbers.empty()) {
    return;
  }
  const int null = ::open("/dev/null", O_RDONLY | O_CLOEXEC);
  for (const int fd : numbers) {
    if (fd != null && ::dup3(null, fd, O_CLOEXEC) < 0) {
      ::close(fd);
    }
  }
  if (!numbers.contains(null)) {
    ::close(null);
  }
}

// The C library has made its allocator usable by the time that it calls this.
void begin_child() {
  const int error = errno;
  const Withheld& parents = process_local<Withheld>();
  ++forks;
  fork_mutex.unlock();
  replace_by_null(parents);
  for (const auto& action : parents.actions) {
    action();
  }
  errno = error;
}

[[maybe_unused]] const int kForkHandlers =
    ::pthread_atfork([] { fork_mutex.lock(); }, [] { fork_mutex.unlock(); }, begin_child);

/// Adds an element to one of this process's lists for as long as the result lives.
template <class List>
ForkRule add_rule(List Withheld::* member, typename List::value_type element) {
  List& list = process_local<Withheld>().*member;
  auto lock = lock_out_fork();
  const auto entry = list.insert(list.end(), std::move(element));
  lock.unlock();
  return {&list, [entry](List* owner) {
            const auto held = lock_out_fork();
            owner->erase(entry);
          }};
}

}  // namespace

std::unique_lock<std::mutex> lock_out_fork() {
  return std::unique_lock(fork_mutex);
}

uint64_t fork_depth() {
  return forks;
}

void withhold_locked(int fd) {
  process_local<Withheld>().descriptors[fd] = file_at(fd);
}

void close_descriptor(int fd) {
  auto lock = lock_out_fork();
  if (process_local<Withheld>().descriptors.erase(fd) == 0) {
    lock.unlock();  // Closing a file of another kind may take long.
  }
  ::close(fd);
}

void withhold(const TcpSocket& socket) {
  const auto lock = lock_out_fork();
  if (const FileId file = file_at(socket.fd); file.second == socket.inode) {
    process_local<Withheld>().descriptors[socket.fd] = file;
    ::fcntl(socket.fd, F_SETFD, FD_CLOEXEC);
  }
}

ForkRule withhold_sockets_at(const Endpoint& local) {
  return add_rule(&Withheld::socket_rules, rule_for(SocketEnd::Local, local));
}

ForkRule withhold_sockets_to(const Endpoint& peer) {
  return add_rule(&Withheld::socket_rules, rule_for(SocketEnd::Peer, peer));
}

ForkRule run_in_children(std::function<void()> action) {
  return add_rule(&Withheld::actions, std::move(action));
}

}  // namespace tensorcall::detail
