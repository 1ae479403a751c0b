#include <algorithm>
#include <fstream>
#include <system_error>
#include <thread>

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <tensorcall/base/error.h>
#include <tensorcall/base/fork.h>
#include <tensorcall/base/socket.h>
#include <tensorcall/transport/rendezvous/store.h>
#include <tensorcall/transport/rendezvous/store_client.h>

namespace tensorcall::detail {
namespace {

using namespace std::chrono_literals;

// This limits an operation that waits for no other worker.
constexpr auto kStoreOperationTimeout = 30s;

Descriptor wait_for_listener(const Endpoint& endpoint, Deadline deadline) {
  for (Duration pause = 5ms;; pause = std::min<Duration>(pause * 9 / 8, 100ms)) {
    if (Descriptor socket = try_connecting(endpoint)) {
      return socket;
    }
    if (Clock::now() >= deadline) {
      throw TimeoutError("start-up timed out: rank 0 is not listening on " + endpoint.to_string());
    }
    std::this_thread::sleep_for(pause);
  }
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

StorePtr reach_launchers_store(const Endpoint& endpoint, Deadline deadline) {
  // TCPStore's own retries back off by seconds, and log each attempt.
  wait_for_listener(endpoint, deadline);
  c10d::TCPStoreOptions options;
  options.port = endpoint.port;
  options.waitWorkers = false;
  options.timeout = kStoreOperationTimeout;
  // The program may have a client of its own there, which children must keep. So ours is known by
  // when it appeared.
  const std::vector<TcpSocket> earlier = tcp_sockets();
  StorePtr store = c10::make_intrusive<c10d::TCPStore>(endpoint.address, options);
  for (const TcpSocket& socket : tcp_sockets_since(earlier)) {
    if (socket.peer == endpoint) {
      withhold(socket);
    }
  }
  return store;
}

StorePtr reach_own_store(const Endpoint& endpoint, const Signer& signer, Deadline deadline) {
  Descriptor socket = wait_for_listener(endpoint, deadline);
  // Even a worker whose time is up gives the handshake a moment.
  const Deadline now = Clock::now();
  const Deadline patience = std::clamp(deadline, now + 1s, now + kStoreOperationTimeout);
  StorePtr store = c10::make_intrusive<StoreClient>(std::move(socket), endpoint, signer, patience);
  store->setTimeout(kStoreOperationTimeout);
  return store;
}

}  // namespace tensorcall::detail
