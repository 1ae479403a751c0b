// What strangers and long idleness do to a worker.
#include <ctime>
#include <future>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <tensorcall/transport/socket.h>
#include <tensorcall/transport/store.h>
#include <tensorcall/transport/store_location.h>
#include <tensorcall/transport/tensorpipe/control_kind.h>
#include <tensorcall/transport/tensorpipe/handshake.h>
#include <tensorcall/wire/frame.h>

#include "support/files.h"
#include "support/probes.h"
#include "support/stranger.h"

using namespace tensorcall::test;

namespace ports {
namespace {

namespace detail = rpc::detail;

at::Tensor doubled(at::Tensor x) {
  return 2 * x;
}

double cpu_seconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&doubled, &cpu_seconds>();
}

bool carries_small_and_large(const rpc::AgentView& agent, int to) {
  return std::ranges::all_of(std::array{4, 1'000'000}, [&](int size) {
    return agent.rpc_sync<&doubled>(to, torch::ones({size})).eq(2).all().item<bool>();
  });
}

#if TENSORCALL_WITH_TENSORPIPE
/// The job's id, which rank 0 has put in the store.
std::string job_at(const std::string& init_method) {
  const auto store = detail::open_file_store(detail::StoreLocation::parse(init_method).path);
  return rpc::Reader(Message{{}, store->get_to_str("tensorcall/1/job")}).read<std::string>();
}

TEST_CASE("A worker's port drops strangers, and the worker serves on and accepts peers",
          "[SEC-3][SEC-4]") {
  if (uses_process_group()) {
    SKIP("it is about the TensorPipe backend");
  }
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
      detail::Bytes frames;
      detail::append_frame(frames, detail::Handshake(wrong, rank).hello());
      detail::append_frame(
          frames, detail::control_message(detail::ControlKind::Proof, wrong.signer.sign("dial")));
      Stranger impostor(endpoint);
      impostor.send(frames);
      refusals += impostor.read_to_end();
    }
  }
  CHECK_THAT(refusals, Catch::Matchers::ContainsSubstring("different tokens"));
  CHECK_THAT(refusals, !Catch::Matchers::ContainsSubstring("right"));
  CHECK(carries_small_and_large(workers[0], 1));
  CHECK(carries_small_and_large(workers[1], 0));
}
#endif

TEST_CASE("A worker with the wrong token is turned away, and the right one still joins",
          "[SEC-3]") {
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
  CHECK(carries_small_and_large(start(1, "right"), 0));
  leader.get();
}

TEST_CASE("Connected, idle workers use under 1% of a core, and stay usable", "[START-9]") {
  constexpr std::chrono::duration<double> kIdle = 3s;
  ProcessCluster cluster(2, serve);
  REQUIRE(carries_small_and_large(cluster.agent(), 1));
  CHECK(rpc::remote<&sum>(1, 1, 2).to_here() == 3);
  std::this_thread::sleep_for(500ms);  // libtorch's own threads spin for a while after their work.

  const double peer_before = rpc::rpc_sync<&cpu_seconds>(1);
  const double own_before = cpu_seconds();
  std::this_thread::sleep_for(kIdle);
  CHECK(cpu_seconds() - own_before < 0.01 * kIdle.count());
  CHECK(rpc::rpc_sync<&cpu_seconds>(1) - peer_before < 0.01 * kIdle.count());
  CHECK(carries_small_and_large(cluster.agent(), 1));
}

}  // namespace
}  // namespace ports
