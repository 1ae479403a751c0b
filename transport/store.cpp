#include <charconv>
#include <fstream>
#include <system_error>
#include <thread>

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <tensorcall/transport/environment.h>
#include <tensorcall/transport/socket.h>
#include <tensorcall/transport/store.h>
#include <tensorcall/wire/error.h>

namespace tensorcall::detail {
namespace {

using namespace std::chrono_literals;

// For one operation. The rendezvous polls, so none of them waits for another worker.
constexpr auto kStoreOperationTimeout = 30s;

StoreLocation tcp_location(std::string host, const std::string& port, const std::string& source) {
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  }
  StoreLocation location{.host = std::move(host)};
  const char* end = port.data() + port.size();
  const auto [stop, status] = std::from_chars(port.data(), end, location.port);
  if (location.host.empty() || status != std::errc() || stop != end || location.port == 0) {
    throw UsageError(source + " needs a host, and a port from 1 to 65535");
  }
  // torchrun serves the store that its own variables point at, and no other.
  location.hosted_by_launcher =
      env_string("TORCHELASTIC_USE_AGENT_STORE") == "True" && env_string("MASTER_PORT") == port;
  return location;
}

StoreLocation location_from_environment() {
  const auto host = env_string("MASTER_ADDR");
  const auto port = env_string("MASTER_PORT");
  if (!host || !port) {
    throw UsageError(std::string(host ? "MASTER_PORT" : "MASTER_ADDR") +
                     " is not set; set it, or give options.init_method");
  }
  return tcp_location(*host, *port, "MASTER_ADDR=" + *host + " MASTER_PORT=" + *port);
}

c10::intrusive_ptr<c10d::Store> open_file_store(const std::string& path) {
  // FileStore would wait minutes for a missing folder to appear.
  if (!std::ofstream(path, std::ios::app)) {
    throw UsageError("cannot open the store file " + path + ": " +
                     std::generic_category().message(errno));
  }
  // With no worker count the file is never removed. Removing it would race with the next start.
  auto store = c10::make_intrusive<c10d::FileStore>(path, -1);
  store->setTimeout(kStoreOperationTimeout);
  return store;
}

}  // namespace

StoreLocation StoreLocation::parse(const std::string& init_method) {
  constexpr std::string_view kTcp = "tcp://";
  constexpr std::string_view kFile = "file://";
  if (init_method == "env://") {
    return location_from_environment();
  }
  if (init_method.starts_with(kTcp)) {
    const std::string rest = init_method.substr(kTcp.size());
    const size_t colon = rest.rfind(':');
    return tcp_location(rest.substr(0, colon),
                        colon == std::string::npos ? "" : rest.substr(colon + 1),
                        "init_method '" + init_method + "'");
  }
  if (init_method.starts_with("file:///")) {
    return {.path = init_method.substr(kFile.size())};
  }
  throw UsageError("init_method '" + init_method +
                   "' is none of env://, tcp://host:port and file:///path");
}

std::string StoreLocation::address() const {
  const auto addresses = resolve(host);
  if (addresses.empty()) {
    throw UsageError("the store's host '" + host + "' does not resolve");
  }
  return addresses.front();
}

std::string StoreLocation::to_string() const {
  return is_file() ? "file://" + path : "tcp://" + Endpoint{host, port}.to_string();
}

c10::intrusive_ptr<c10d::Store> open_store(const StoreLocation& location, Rank rank,
                                           Deadline deadline) {
  if (location.is_file()) {
    return open_file_store(location.path);
  }
  const Endpoint endpoint{location.address(), location.port};
  c10d::TCPStoreOptions options;
  options.port = endpoint.port;
  options.waitWorkers = false;
  options.timeout = kStoreOperationTimeout;
  if (rank == 0 && !location.hosted_by_launcher) {
    options.isServer = true;
    try {
      // Left to itself, TCPStore would listen on every interface.
      options.masterListenFd = listen_on(endpoint).release();
    } catch (const std::system_error& error) {
      throw UsageError("rank 0 cannot listen on " + endpoint.to_string() + ": " + error.what());
    }
  } else {
    // TCPStore's own retries back off by seconds, and log each attempt.
    while (!is_listening(endpoint)) {
      if (Clock::now() >= deadline) {
        throw TimeoutError("start-up timed out: rank 0 is not listening on " +
                           endpoint.to_string());
      }
      std::this_thread::sleep_for(10ms);
    }
  }
  return c10::make_intrusive<c10d::TCPStore>(endpoint.address, options);
}

}  // namespace tensorcall::detail
