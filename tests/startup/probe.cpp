// A worker that the start-up tests run in many settings. Each rank calls every other, sends a large
// tensor to its neighbour, and prints the backend and where it listens.

#include <iostream>
#include <sys/socket.h>

#include <ATen/ops/arange.h>
#include <ATen/ops/equal.h>

#include <tensorcall/rpc/rpc.h>

#include "support/listeners.h"
#include "support/routes.h"

namespace rpc = tensorcall;

namespace {

at::Tensor probe_echo(at::Tensor tensor) {
  return tensor;
}

std::string listening_endpoints() {
  std::string endpoints;
  for (const auto& endpoint : rpc::test::own_listeners(AF_UNSPEC)) {
    endpoints += " " + endpoint.to_string();
  }
  return endpoints;
}

void probe(const rpc::Options& options) {
  const int rank = rpc::rank_from_environment().value_or(0);
  rpc::Agent agent =
      rpc::init_rpc("worker" + std::to_string(rank), rpc::Registry().add<&probe_echo>(), options);
  const std::string endpoints = listening_endpoints();
  const int large_size = rpc::detail::env_int("PROBE_ELEMENTS").value_or(100'000);
  const auto workers = agent.get_workers();
  for (const rpc::WorkerInfo& worker : workers) {
    const bool is_neighbour = worker.rank == (rank + 1) % std::ssize(workers);
    const at::Tensor sent = at::arange(is_neighbour ? large_size : 10);
    if (!at::equal(agent.rpc_sync<&probe_echo>(worker, sent), sent)) {
      throw std::runtime_error("the echo of " + worker.name + " is wrong");
    }
  }
  agent.shutdown();
  const bool piped = rpc::test::bulk_bytes(agent.stats()) > 0;
  std::cout << "worker" + std::to_string(rank) + " used " +
                   (piped ? "tensorpipe" : "process_group") + " at" + endpoints + "\n";
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::chrono::seconds timeout(rpc::detail::env_int("PROBE_STARTUP_SECONDS").value_or(300));
    probe({.init_method = argc > 1 ? argv[1] : "env://", .startup_timeout = timeout});
  } catch (const std::exception& error) {
    std::cerr << error.what() + std::string("\n");
    return 1;
  }
}
