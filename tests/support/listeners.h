#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <sys/socket.h>
#include <unistd.h>
#include <vector>

#include <tensorcall/base/socket.h>

namespace tensorcall::test {

/// Where this process listens. AF_UNSPEC stands for any family.
inline std::vector<detail::Endpoint> own_listeners(int family = AF_INET) {
  std::vector<detail::Endpoint> endpoints;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    const auto option = [fd](int name) {
      int value = 0;
      socklen_t size = sizeof value;
      return ::getsockopt(fd, SOL_SOCKET, name, &value, &size) == 0 ? value : 0;
    };
    if (option(SO_ACCEPTCONN) != 0 && (family == AF_UNSPEC || option(SO_DOMAIN) == family)) {
      endpoints.push_back(detail::local_endpoint(detail::Descriptor(::dup(fd))));
    }
  }
  return endpoints;
}

/// Where this process listens, and did not at an earlier `own_listeners`.
inline std::vector<detail::Endpoint> listeners_since(const std::vector<detail::Endpoint>& earlier) {
  auto endpoints = own_listeners();
  std::erase_if(endpoints, [&](const detail::Endpoint& endpoint) {
    return std::ranges::count(earlier, endpoint.port, &detail::Endpoint::port) != 0;
  });
  return endpoints;
}

}  // namespace tensorcall::test
