#pragma once

#include <cstdint>
#include <string>

namespace tensorcall::detail {

/// Where the workers of a group meet: a file, or a host and port.
struct StoreLocation {
  std::string path = {};
  std::string host = {};
  uint16_t port = 0;
  /// The launcher runs the server, so rank 0 is a client like the rest.
  bool hosted_by_launcher = false;

  /// Reads "env://", "tcp://host:port" or "file:///path".
  static StoreLocation parse(const std::string& init_method);

  bool is_file() const { return !path.empty(); }
  /// Whether it can hold keys of an earlier run.
  bool is_persistent() const { return is_file() || hosted_by_launcher; }
  std::string to_string() const;
};

}  // namespace tensorcall::detail
