#include "support/captured_log.h"
#include "support/files.h"
#include "support/probes.h"

using namespace tensorcall::test;

namespace stops {
namespace {

rpc::RRef<Tracked> kept;
void keep(rpc::RRef<Tracked> object) {
  kept = std::move(object);
}

std::atomic<bool> wait_was_cancelled = false;
void wait_for_ever(Gate gate) {
  try {
    pass_later(gate).get();
  } catch (const rpc::CancelledError&) {
    std::this_thread::sleep_for(50ms);  // A stop that did not join this would be over by now.
    wait_was_cancelled = true;
  }
}

void occupy_until_stopped(Gate gate) {
  pass_later(gate);
  const auto is_stopped = [] {
    try {
      rpc::make_rref(1);
      return false;
    } catch (const rpc::UsageError&) {
      return true;
    }
  };
  if (!eventually(is_stopped)) {
    throw std::runtime_error("the worker never stopped");
  }
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&keep, &wait_for_ever, &occupy_until_stopped>();
}

TEST_CASE("An immediate stop waits for no peer, not even a frozen one", "[stopping]") {
  const bool with_calls = GENERATE(false, true);
  ProcessCluster cluster(2, serve);
  std::vector<rpc::Future<void>> pending;
  if (with_calls) {
    pending.push_back(rpc::rpc_async<&wait_at>({1, 0s}, Gate::make()));
    rpc::rpc_sync<&keep>(1, rpc::remote<Tracked>(0, 1));
  }
  cluster.process(1).pause();
  if (with_calls) {
    pending.push_back(rpc::rpc_async<&open_gate>({1, 0s}, Gate::make()));
  }
  cluster.agent().shutdown_now();
  for (const auto& call : pending) {
    REQUIRE(call.done());
    CHECK_FAILS(call.get(), rpc::CancelledError, "worker0 stopped");
  }
  CHECK(cluster.agent().stats().live_threads == 0);
  CHECK(live_objects() == 0);
  cluster.kill(1);
}

TEST_CASE("A stop cancels queued handlers, and fails the waits of running ones and joins them",
          "[stopping]") {
  LocalCluster workers(2, [](Setup& worker) {
    serve(worker);
    worker.options.num_worker_threads = 1;
  });
  wait_was_cancelled = false;
  const Gate started = Gate::make();
  const Gate never_started = Gate::make();
  const auto waiting = workers[0].rpc_async<&wait_for_ever>(1, started);
  REQUIRE(reached_here(started));
  workers[0].rpc_async<&occupy_until_stopped>(1, started);
  REQUIRE(reached_here(started, 2));
  const auto queued = workers[1].rpc_async<&pass_later>(1, never_started);

  workers[1].shutdown_now();
  CHECK(wait_was_cancelled);
  CHECK(arrivals(never_started) == 0);
  CHECK_THROWS_AS(queued.get(), rpc::CancelledError);
  CHECK_FAILS(waiting.get(), rpc::PeerLostError, "worker1");
}

TEST_CASE("While an exception unwinds, an agent stops at once", "[stopping]") {
  LocalCluster workers(2, serve);
  const auto run = [&] {
    const rpc::Agent agent(workers[1].core());
    throw std::runtime_error("unwinding");
  };
  CHECK_FAILS(run(), std::runtime_error, "unwinding");
  CHECK_FAILS(workers[1].rpc_sync<&own_name>(0), rpc::UsageError, "has stopped");
}

TEST_CASE("A handler cannot stop its own agent", "[stopping]") {
  LocalCluster workers(1, serve);
  const auto attempt =
      workers[0].rpc_async<&own_name>(0).then([&](const auto&) { workers[0].shutdown(); });
  CHECK_FAILS(attempt.get(), rpc::UsageError, "cannot stop its own agent");
  CHECK(workers[0].rpc_sync<&own_name>(0) == "worker0");
}

TEST_CASE("A graceful stop that times out is an error, and still stops the worker", "[stopping]") {
  const int early = GENERATE(0, 1);
  LocalCluster workers(2, serve);
  const auto held_by_peer = workers[1 - early].remote<Tracked>(early, 1);
  CHECK(held_by_peer.rpc_sync<&Tracked::value>() == 1);

  CHECK_FAILS(workers[early].shutdown(50ms), rpc::TimeoutError,
              "waiting for " + workers[0].get_worker_info(1 - early).name);
  CHECK(workers[early].stats().live_threads == 0);
  CHECK(live_objects() == 0);
  CHECK_FAILS(workers[early].rpc_sync<&own_name>(0), rpc::UsageError, "has stopped");
  CHECK_NOTHROW(workers[early].shutdown());
}

TEST_CASE("The destructor logs a graceful stop that fails", "[stopping]") {
  LocalCluster workers(2, serve);
  workers[0].shutdown_now();
  const CapturedLog log;
  static_cast<void>(rpc::Agent(workers[1].core()));
  CHECK_THAT(log.text(), Catch::Matchers::ContainsSubstring("worker0 was lost"));
}

TEST_CASE("After a stop, calls and old references give errors and can be destroyed", "[stopping]") {
  const bool gracefully = GENERATE(true, false);
  rpc::RRef<int64_t> number;
  rpc::RRef<Tracked> theirs;
  rpc::RRef<Tracked> mine;
  rpc::Future<int64_t> finished;
  {
    LocalCluster workers(2, serve);
    rpc::Agent& agent = workers[0];
    number = agent.remote<&sum>(1, 1, 2);
    theirs = agent.remote<Tracked>(1, 3);
    mine = agent.remote<Tracked>(0, 4);
    finished = number.to_here_async();
    CHECK(finished.get() + theirs.rpc_sync<&Tracked::value>() + mine.local_value().value() == 10);
    if (!gracefully) {
      agent.shutdown_now();
    }
    workers.finish();
    CHECK_FAILS(agent.rpc_sync<&own_name>(1), rpc::UsageError, "worker0 has stopped");
    CHECK_FAILS(agent.rpc_async<&own_name>(0), rpc::UsageError, "worker0 has stopped");
    CHECK_FAILS(agent.remote<&own_name>(1), rpc::UsageError, "worker0 has stopped");
    CHECK_FAILS(agent.make_rref(1), rpc::UsageError, "worker0 has stopped");
    CHECK_FAILS(agent.barrier(), rpc::UsageError, "worker0 has stopped");
  }
  CHECK_FAILS(rpc::rpc_sync<&own_name>(1), rpc::UsageError, "no agent is running");
  CHECK_FAILS(number.to_here(), rpc::UsageError, "has stopped");
  CHECK_FAILS(theirs.rpc_sync<&Tracked::value>(), rpc::UsageError, "has stopped");
  CHECK(theirs.owner().name == "worker1");
  CHECK(mine.local_value().value() == 4);
  CHECK(finished.then([](const auto& done) { return done.get() + 1; }).get() == 4);

  LocalCluster next(2, serve);
  CHECK_FAILS(next[0].rpc_sync<&keep>(1, theirs), rpc::UsageError, "has stopped");
  theirs = {};
  mine = {};
  CHECK(live_objects() == 0);
}

TEST_CASE("Processes start again at the same place after stopping", "[stopping]") {
  end_shared_cluster();
  static constexpr int kLives = 4;
  static constexpr auto kStart = [](int rank, const std::string& init_method, int life) {
    Setup setup(rank, 2, init_method);
    setup.name += "-" + std::to_string(life);
    serve(setup);
    return setup.start();
  };
  const FreePort port;
  const ScratchFile file;
  const std::string init_method = GENERATE(true, false) ? port.init_method() : file.init_method();
  Process other(
      [](const Process::Arguments& arguments) {
        for (int life = 0; life < kLives; ++life) {
          kStart(1, arguments[0], life).shutdown();
        }
        return 0;
      },
      {init_method});
  for (int life = 0; life < kLives; ++life) {
    rpc::Agent agent = kStart(0, init_method, life);
    CHECK(call<&own_name>(Form::Remote, 1) == "worker1-" + std::to_string(life));
    rpc::rpc_sync<&keep>(1, rpc::remote<Tracked>(0, life));
    agent.shutdown(kPatience);
  }
  CHECK(other.wait() == 0);
}

}  // namespace
}  // namespace stops
