// What strangers do to a worker.
#include <future>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <tensorcall/base/socket.h>
#include <tensorcall/transport/rendezvous/store.h>
#include <tensorcall/transport/rendezvous/store_location.h>

#include "support/echo.h"
#include "support/files.h"
#include "support/listeners.h"
#include "support/probes.h"
#include "support/stranger.h"

using namespace tensorcall::test;

namespace ports {
namespace {

namespace detail = rpc::detail;

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&echo_with_note>();
}

#if TENSORCALL_WITH_TENSORPIPE
/// The job's id, which rank 0 has put in the store.
std::string job_at(const std::string& init_method) {
  const auto store = detail::open_file_store(detail::StoreLocation::parse(init_method).path);
  return rpc::Reader(Message{{}, store->get_to_str("tensorcall/1/job")}).read<std::string>();
}

TEST_CASE("A worker's port drops strangers, and the worker serves on and accepts peers",
          "[authentication][stray_connections]") {
  needs_tensorpipe_backend();
  end_shared_cluster();
  const auto inherited = own_listeners();
  const ScratchFile file;
  LocalCluster workers(2, [&](Setup& worker) {
    serve(worker);
    worker.options.init_method = file.init_method();
    worker.options.token = "right";
  });
  const auto endpoints = listeners_since(inherited);
  REQUIRE(endpoints.size() == 2);

  std::vector<Stranger> silent;
  std::string refusals;
  for (const detail::Endpoint& endpoint : endpoints) {
    CHECK(detail::try_connecting(endpoint));  // As a health check does: connects, and hangs up.
    silent.emplace_back(endpoint);

    Stranger browser(endpoint);
    browser.send("GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n");
    CHECK_FALSE(browser.read_to_end().starts_with("HTTP"));

    // It does not know which rank has this port, so it tries both.
    for (const int rank : {0, 1}) {
      const detail::Credentials wrong{job_at(file.init_method()), 1 - rank, 2,
                                      detail::Signer("wrong")};
      refusals += Stranger(endpoint).try_handshake(wrong, rank);
    }
  }
  CHECK_THAT(refusals, Catch::Matchers::ContainsSubstring("different tokens"));
  CHECK_THAT(refusals, !Catch::Matchers::ContainsSubstring("right"));
  CHECK(serves_megabytes(workers[0], 1));
  CHECK(serves_megabytes(workers[1], 0));
}
#endif

TEST_CASE("A worker with the wrong token is turned away, and the right one still joins",
          "[authentication]") {
  end_shared_cluster();
  const FreePort port;
  const auto start = [&](int rank, const char* token) {
    Setup setup(rank, 2, port.init_method());
    serve(setup);
    setup.options.token = token;
    return setup.start();
  };
  auto leader = std::async(std::launch::async, [&] { start(0, "right").shutdown(kPatience); });
  CHECK_FAILS(start(1, "wrong"), rpc::UsageError, "another token");
  CHECK(serves_megabytes(start(1, "right"), 0));
  leader.get();
}

}  // namespace
}  // namespace ports
