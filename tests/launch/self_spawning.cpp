// Spawns two workers, which print their rank and first argument. Rank 0 listens on the job's port.

#include <iostream>
#include <netinet/in.h>
#include <string>
#include <sys/socket.h>

#include <tensorcall/base/environment.h>
#include <tensorcall/launch/launch.h>

namespace {

bool can_listen(int port, int reuse_address) {
  const int fd = ::socket(AF_INET, SOCK_STREAM, 0);
  ::setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &reuse_address, sizeof(reuse_address));
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(port);
  return ::bind(fd, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0 &&
         ::listen(fd, 1) == 0;
}

}  // namespace

int main(int /*argc*/, char** argv) {
  if (const auto code = tensorcall::spawn_workers(2, argv)) {
    return *code;
  }
  const int rank = tensorcall::rank_from_environment().value_or(-1);
  std::string line = std::to_string(rank) + " " + argv[1];
  if (rank == 0) {
    const int port = tensorcall::detail::env_int("MASTER_PORT").value_or(0);
    line += can_listen(port, 0) ? " unreserved" : " reserved";
    line += can_listen(port, 1) ? " usable" : " unusable";
  }
  std::cout << line + "\n";
}
