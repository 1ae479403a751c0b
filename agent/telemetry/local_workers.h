#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

/// A worker of this user on this host, as the name of its local socket shows it.
struct LocalWorker {
  std::string socket_name;
  /// The labels of its job, and of where that met.
  std::string job = {};
  std::string place = {};
  Rank id = 0;
  int64_t process = 0;
};

std::string local_status_name(const std::string& job, const std::string& place, Rank id);
std::vector<LocalWorker> find_local_workers();

}  // namespace tensorcall::detail
