#include <fstream>
#include <system_error>
#include <thread>

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <tensorcall/base/error.h>
#include <tensorcall/base/socket.h>
#include <tensorcall/transport/rendezvous/store.h>

namespace tensorcall::detail {
namespace {

using namespace std::chrono_literals;

// This limits one operation. The rendezvous polls, so no operation waits for another worker.
constexpr auto kStoreOperationTimeout = 30s;

c10d::TCPStoreOptions tcp_options(uint16_t port) {
  c10d::TCPStoreOptions options;
  options.port = port;
  options.waitWorkers = false;
  options.timeout = kStoreOperationTimeout;
  return options;
}

/// The program may have a client of its own at a launcher's store, which children must keep. So
/// ours is known by when it appeared.
StorePtr open_tcp_store(const Endpoint& server, const c10d::TCPStoreOptions& options) {
  const std::vector<TcpSocket> earlier = tcp_sockets();
  StorePtr store = c10::make_intrusive<c10d::TCPStore>(server.address, options);
  for (const TcpSocket& socket : tcp_sockets_since(earlier)) {
    if (socket.peer == server) {
      withhold(socket);
    }
  }
  return store;
}

}  // namespace

StorePtr open_file_store(const std::string& path) {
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

ServedStore serve_store(const Endpoint& endpoint, bool on_every_interface) {
  c10d::TCPStoreOptions options = tcp_options(endpoint.port);
  options.isServer = true;
  const char* wildcard = endpoint.is_ipv6() ? "::" : "0.0.0.0";
  const Endpoint local{on_every_interface ? wildcard : endpoint.address, endpoint.port};
  try {
    // Left to itself, TCPStore would always listen on every interface.
    options.masterListenFd = listen_on(local).release();
  } catch (const std::system_error& error) {
    throw UsageError("rank 0 cannot listen on " + endpoint.to_string() + ": " + error.what());
  }
  ForkRule rule = withhold_sockets_at(local);
  const SigpipeBlock block;
  return {std::move(rule), open_tcp_store(endpoint, options)};
}

StorePtr reach_store(const Endpoint& endpoint, Deadline deadline) {
  // TCPStore's own retries back off by seconds, and log each attempt.
  while (!try_connecting(endpoint)) {
    if (Clock::now() >= deadline) {
      throw TimeoutError("start-up timed out: rank 0 is not listening on " + endpoint.to_string());
    }
    std::this_thread::sleep_for(10ms);
  }
  return open_tcp_store(endpoint, tcp_options(endpoint.port));
}

}  // namespace tensorcall::detail
