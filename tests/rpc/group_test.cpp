
#include "support/files.h"
#include "support/probes.h"
#include "support/variable.h"

using namespace tensorcall::test;

namespace groups {
namespace {

using Names = std::vector<std::string>;

Names call_everyone() {
  Names names;
  for (const rpc::WorkerInfo& worker : rpc::get_workers()) {
    names.push_back(rpc::rpc_sync<&own_name>(worker));
  }
  return names;
}

rpc::WorkerInfo look_up(rpc::WorkerInfo worker) {
  return rpc::get_worker_info(worker.name);
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&call_everyone, &look_up>();
}

/// Starts a rank of a pair with the given init_method, or else from the environment alone.
rpc::Agent start_one_of_two(int rank, const std::string& init_method) {
  Setup setup(rank, 2, init_method);
  serve(setup);
  if (init_method == "env://") {
    const Variable own_rank("RANK", std::to_string(rank));
    const Variable world_size("WORLD_SIZE", "2");
    return rpc::init_rpc(setup.name, setup.registry);
  }
  return rpc::init_rpc(setup.name, setup.registry, setup.options);
}

TEST_CASE("Every worker can list and call every other", "[groups]") {
  shared_cluster(4, serve);
  REQUIRE(rpc::get_workers().size() == 4);
  for (int rank = 0; rank < 4; ++rank) {
    CHECK(rpc::get_workers()[rank] == rpc::WorkerInfo{"worker" + std::to_string(rank), rank});
    CHECK(rpc::rpc_sync<&call_everyone>(rank) == Names{"worker0", "worker1", "worker2", "worker3"});
  }
}

TEST_CASE("A worker's info is a value that can be compared, hashed and sent", "[groups]") {
  shared_cluster(4, serve);
  const rpc::WorkerInfo self = rpc::get_worker_info();
  const rpc::WorkerInfo peer = rpc::get_worker_info("worker2");
  CHECK(self == rpc::WorkerInfo{"worker0", 0});
  CHECK(peer == rpc::WorkerInfo{"worker2", 2});
  CHECK(peer == rpc::get_worker_info(2));
  CHECK(self != peer);
  CHECK(self < peer);
  CHECK(std::unordered_set{self, peer, rpc::get_worker_info(0)}.size() == 2);
  CHECK(rpc::rpc_sync<&look_up>(1, peer) == peer);
  CHECK_FAILS(rpc::get_worker_info("worker4"), rpc::UsageError, "no worker is named 'worker4'");
}

TEST_CASE("A group of one works", "[groups]") {
  LocalCluster alone(1, serve);
  CHECK(call<&call_everyone>(ANY_FORM, 0) == Names{"worker0"});
  CHECK(rpc::all_gather(7) == std::vector{7});
}

TEST_CASE("A name must be 1 to 127 letters, digits, '_', '-' and ':'", "[groups]") {
  const auto start_as = [](const std::string& name) {
    return LocalCluster(1, [&](Setup& worker) { worker.name = name; })[0].get_worker_info().name;
  };
  for (const std::string& name :
       Names{"", std::string(128, 'a'), "a b", "a.b", "a/b", "a\n", "\xc3\xa9"}) {
    CHECK_FAILS(start_as(name), rpc::UsageError, "worker name", "1 to 127");
  }
  for (const std::string& name : Names{"a", std::string(127, 'a'), "Az_09-:"}) {
    CHECK(start_as(name) == name);
  }
}

TEST_CASE("A name that is used twice fails the start of every worker", "[groups]") {
  end_shared_cluster();
  const FreePort port;
  auto starts = start_threads(3, [&](int rank) {
    Setup setup(rank, 3, port.init_method());
    setup.name = rank == 0 ? "single" : "twin";
    setup.start().shutdown_now();
  });
  for (auto& start : starts) {
    CHECK_FAILS(start.get(), rpc::UsageError, "'twin' is used by ranks");
  }
}

TEST_CASE("Workers meet by the environment, at a port or in a file", "[groups]") {
  end_shared_cluster();
  const FreePort port;
  const ScratchFile file;
  const std::string init_method =
      std::array{std::string("env://"), port.init_method(), file.init_method()}[GENERATE(0, 1, 2)];
  CAPTURE(init_method);
  const Variable address("MASTER_ADDR", init_method == "env://" ? "127.0.0.1" : "");
  const Variable master_port("MASTER_PORT", std::to_string(port.number()));
  Process other(
      [](const Process::Arguments& arguments) {
        start_one_of_two(1, arguments[0]).shutdown();
        return 0;
      },
      {init_method});
  rpc::Agent agent = start_one_of_two(0, init_method);
  CHECK(rpc::rpc_sync<&call_everyone>(1) == Names{"worker0", "worker1"});
  agent.shutdown(kPatience);
  CHECK(other.wait() == 0);
}

TEST_CASE("A rank that never comes is an error that names it", "[groups]") {
  const FreePort port;
  const ScratchFile file;
  const std::string init_method = GENERATE(true, false) ? port.init_method() : file.init_method();
  const auto start_alone = [&](int rank) {
    Setup setup(rank, 2, init_method);
    setup.options.startup_timeout = 100ms;
    return setup.start();
  };
  CHECK_FAILS(start_alone(1), rpc::TimeoutError, "rank 0");
  CHECK_FAILS(start_alone(0), rpc::TimeoutError, "missing: 1");
}

TEST_CASE("Nothing can be done before a start", "[groups]") {
  end_shared_cluster();
  CHECK_FAILS(call<&own_name>(ANY_FORM, 0), rpc::UsageError, "init_rpc");
  CHECK_FAILS(rpc::remote<Tracked>(0, 1), rpc::UsageError, "init_rpc");
  CHECK_FAILS(rpc::make_rref(1), rpc::UsageError, "init_rpc");
  CHECK_FAILS(rpc::get_worker_info(), rpc::UsageError, "init_rpc");
  CHECK_FAILS(rpc::barrier(), rpc::UsageError, "init_rpc");
}

TEST_CASE("A second start is an error that leaves the running worker unharmed", "[groups]") {
  std::vector<Setup> setups;
  LocalCluster workers(2, [&](Setup& worker) {
    serve(worker);
    setups.push_back(worker);
  });
  for (const Setup& again : setups) {
    CHECK_FAILS(rpc::init_rpc(again.name, again.registry, again.options), rpc::UsageError,
                "already runs rank");
    CHECK(workers[0].rpc_sync<&call_everyone>(1) == Names{"worker0", "worker1"});
  }
}

TEST_CASE("A bad option is an error that names it", "[options]") {
  using Spoil = void (*)(rpc::Options&);
  const std::vector<std::pair<std::string, Spoil>> cases{
      {"rank 1 is outside", [](rpc::Options& o) { o.rank = 1; }},
      {"rank -1 is outside", [](rpc::Options& o) { o.rank = -1; }},
      {"world size", [](rpc::Options& o) { o.world_size = 0; }},
      {"num_worker_threads", [](rpc::Options& o) { o.num_worker_threads = 0; }},
      {"max_threads", [](rpc::Options& o) { o.max_threads = 15; }},
      {"rpc_timeout", [](rpc::Options& o) { o.rpc_timeout = -1s; }},
      {"startup_timeout", [](rpc::Options& o) { o.startup_timeout = -1s; }},
      {"max_depth", [](rpc::Options& o) { o.limits.max_depth = 0; }},
      {"max_message_bytes", [](rpc::Options& o) { o.limits.max_message_bytes = 0; }},
      {"'udp://127.0.0.1:1'", [](rpc::Options& o) { o.init_method = "udp://127.0.0.1:1"; }},
      {"a port from 1 to 65535", [](rpc::Options& o) { o.init_method = "tcp://127.0.0.1"; }},
      {"a port from 1 to 65535", [](rpc::Options& o) { o.init_method = "tcp://127.0.0.1:65536"; }},
      {"/no/such/folder/store",
       [](rpc::Options& o) { o.init_method = "file:///no/such/folder/store"; }}};
  for (const auto& bad : cases) {
    CHECK_FAILS(LocalCluster(1, [&](Setup& worker) { bad.second(worker.options); }),
                rpc::UsageError, bad.first);
  }
}

TEST_CASE("A missing or malformed variable is an error that names it", "[options]") {
  end_shared_cluster();
  const FreePort port;
  const std::array<Variable, 4> good{{{"RANK", "0"},
                                      {"WORLD_SIZE", "1"},
                                      {"MASTER_ADDR", "127.0.0.1"},
                                      {"MASTER_PORT", std::to_string(port.number())}}};
  const std::vector<std::pair<const char*, std::string>> cases{
      {"RANK", ""},
      {"RANK", "first"},
      {"WORLD_SIZE", ""},
      {"WORLD_SIZE", "2x"},
      {"MASTER_ADDR", ""},
      {"MASTER_PORT", ""},
      {"MASTER_PORT", "0"},
      {"TENSORCALL_BACKEND", "pigeon"},
      {"TENSORCALL_PIPE_EVERYTHING", "maybe"},
      {"TENSORCALL_SAME_HOST_SHORTCUTS", "2"}};
  for (const auto& [name, value] : cases) {
    const Variable bad(name, value);
    CHECK_FAILS(rpc::init_rpc("solo", {}), rpc::UsageError, name, value);
  }
  CHECK(rpc::init_rpc("solo", {}).get_workers().size() == 1);
}

}  // namespace
}  // namespace groups
