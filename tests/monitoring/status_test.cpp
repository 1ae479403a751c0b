// Each query names this process or its job's address, so none reaches another test's workers.

#include <future>
#include <unistd.h>

#include <c10/util/ScopeExit.h>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <tensorcall/agent/telemetry/status_protocol.h>
#include <tensorcall/autograd/autograd.h>
#include <tensorcall/base/datagram.h>
#include <tensorcall/monitor/status.h>
#include <tensorcall/rpc/process_group.h>

#include "monitoring/workers.h"
#include "support/files.h"

namespace tensorcall::test::monitoring {
namespace {

using Catch::Matchers::ContainsSubstring;

const std::string kToken = "the job's token";
// For queries that are meant to time out.
constexpr Duration kShortly = 300ms;

void serve_with_token(Setup& worker) {
  serve(worker);
  worker.options.token = kToken;
  worker.options.num_worker_threads = 1;
  worker.options.heartbeat_timeout = Duration::zero();
}

JobStatus only_job(const StatusOptions& options) {
  auto jobs = query_status(options);
  REQUIRE(jobs.size() == 1);
  return std::move(jobs.front());
}

JobStatus own_job(Duration timeout = kPatience) {
  return only_job({.process = ::getpid(), .token = "", .timeout = timeout});
}

JobStatus job_at(const std::string& address, Duration timeout = kPatience) {
  return only_job({.init_method = address, .token = kToken, .timeout = timeout});
}

std::string states_of(const JobStatus& job) {
  std::string states;
  for (const WorkerStatus& worker : job.workers) {
    states += (states.empty() ? "" : ", ") + worker.worker.name + " " +
              (worker.in_shutdown ? "serving" : to_string(worker.state));
  }
  return states;
}

/// For a query that must give up on a worker. On a busy machine it may give up on others too, or on
/// finding the job, so ask until the answer is right.
std::string states_seen_quickly(const std::string& address) try {
  return states_of(job_at(address, kShortly));
} catch (const TimeoutError& error) {
  return error.what();
}

}  // namespace

TEST_CASE("Status shows stuck, frozen and dead workers for what they are", "[status]") {
  ProcessCluster cluster(3, serve_with_token);
  const std::string address = own_job().init_method;
  const auto object = remote<Tracked>(1, int64_t{1});
  const autograd::Context context;
  CHECK(object.rpc_sync<&Tracked::value>() == 1);
  const Gate gate = Gate::make();
  auto stuck = rpc_async<&occupy>(2, gate);
  auto behind = rpc_async<&sum>(2, 1, 2);

  JobStatus job;
  REQUIRE(eventually([&] {
    job = job_at(address);
    return states_of(job) == "worker0 alive, worker1 serving, worker2 serving" &&
           job.workers[2].stats->queued_tasks == 1 && job.workers[2].stats->busy_threads == 1;
  }));
  CHECK(job.workers[0].stats->pending_calls == 2);
  CHECK(job.workers[0].stats->held_rrefs == 1);
  CHECK(job.workers[0].stats->autograd_contexts == 1);
  CHECK(job.workers[1].stats->owned_rrefs == 1);
  CHECK(job.workers[2].process == cluster.process(2).id());
  const CallInFlight oldest = job.workers[2].stats->oldest_calls.at(0);
  CHECK_THAT(oldest.function, ContainsSubstring("occupy"));
  CHECK(job_at(address).workers[2].stats->oldest_calls.at(0).age > oldest.age);

  cluster.process(1).pause();
  CHECK(eventually([&] {
    const std::string expected = "worker0 alive, worker1 silent, worker2 serving";
    return states_seen_quickly(address) == expected && states_of(own_job(kShortly)) == expected;
  }));
  cluster.process(1).resume();
  CHECK(object.rpc_sync<&Tracked::value>() == 1);

  cluster.kill(2);
  CHECK_THROWS_AS(stuck.get(), PeerLostError);
  job = job_at(address);
  CHECK(states_of(job) == "worker0 alive, worker1 serving, worker2 lost");
  CHECK_THAT(job.workers[2].note, ContainsSubstring("says: worker2 was lost: "));
}

TEST_CASE("A job is found on its host although its rank 0 is frozen or dead", "[status]") {
  const FreePort port;
  Process first(
      [](const Process::Arguments& arguments) {
        Setup setup(0, 2, arguments[0]);
        serve_with_token(setup);
        const Agent agent = setup.start();
        wait_at(Gate::make());
        return 1;
      },
      {port.init_method()});
  Setup setup(1, 2, port.init_method());
  serve_with_token(setup);
  Agent second = setup.start();
  const auto stop = c10::make_scope_exit([&] { second.shutdown_now(); });
  const auto states = [&] { return states_seen_quickly(port.init_method()); };
  REQUIRE(eventually([&] { return states() == "worker0 alive, worker1 alive"; }));
  first.pause();
  CHECK(eventually([&] { return states() == "worker0 silent, worker1 alive"; }));
  first.kill();
  CHECK(states_of(job_at(port.init_method())) == "worker0 lost, worker1 alive");
}

TEST_CASE("A wrong token is refused with the reason, and no query disturbs the job", "[status]") {
  const FreePort port;
  const ScratchFile file;
  const std::string address = GENERATE(true, false) ? file.init_method() : port.init_method();
  std::atomic<int> losses = 0;
  CHECK_FAILS(job_at(address), PeerLostError, "no job is running at " + address);
  LocalCluster workers(2, [&](Setup& worker) {
    serve_with_token(worker);
    worker.options.init_method = address;
    worker.options.on_loss = [&](const PeerLoss&) { ++losses; };
  });
  CHECK(states_of(job_at(address)) == "worker0 alive, worker1 alive");
  for (const char* token : {"another", ""}) {
    CHECK_FAILS(query_status({.init_method = address, .token = token, .timeout = kPatience}),
                UsageError, address, " token");
  }
  CHECK_FAILS(job_at(address, 0s), UsageError, "above zero");
  CHECK(workers[1].stats().functions.empty());
  CHECK(workers[1].stats().traffic.link_messages == 0);

  std::atomic<bool> has_stopped = false;
  auto asking = std::async(std::launch::async, [&] {
    while (!has_stopped) {
      try {
        query_status({.process = ::getpid(), .token = kToken, .timeout = kShortly});
      } catch (const PeerLostError&) {
        return;
      }
    }
  });
  CHECK_NOTHROW(workers.finish());
  has_stopped = true;
  asking.get();
  CHECK(losses == 0);
  CHECK_FAILS(own_job(), PeerLostError, "neither a worker");
}

TEST_CASE("Status follows a dynamic group beyond its first member", "[status]") {
  needs_tensorpipe_backend();
  const FreePort port;
  const ScratchFile file;
  const std::string address = GENERATE(true, false) ? file.init_method() : port.init_method();
  const auto join = [&](const std::string& name) {
    Setup setup = newcomer(name, address);
    setup.options.token = kToken;
    return setup.start();
  };
  Agent first = join("first");
  const Agent second = join("second");
  Agent third = join("third");
  CHECK(states_of(job_at(address)) == "first alive, second alive, third alive");
  CHECK(job_at(address).dynamic);
  CHECK(second.get_workers().size() == 3);
  first.shutdown();
  third.shutdown_now();
  CHECK(eventually(
      [&] { return states_of(job_at(address)) == "first left, second alive, third lost"; }));
  // This is refused only if a member attends the address.
  CHECK_FAILS(query_status({.init_method = address, .token = "another", .timeout = kPatience}),
              UsageError, "has another token");
}

TEST_CASE("A stop that waits for a handler can be seen, on a user's own group too", "[status]") {
  const FreePort port;
  const auto start = [&](int rank) {
    Setup setup(rank, 2, port.init_method());
    serve(setup);
    return init_rpc(setup.name, setup.registry, init_process_group(setup.options));
  };
  auto starting = std::async(std::launch::async, start, 1);
  Agent caller = start(0);
  Agent callee = starting.get();
  const Gate gate = Gate::make();
  const auto stuck = caller.rpc_async<&occupy>(1, gate);
  REQUIRE(reached_here(gate));
  auto stopping = std::async(std::launch::async, [&] { callee.shutdown_now(); });
  CHECK(eventually([&] { return states_of(own_job()) == "worker0 alive, worker1 stopping"; }));
  CHECK(own_job().workers.at(1).stats->oldest_calls.size() == 1);
  open_gate(gate);
  stopping.get();
  caller.shutdown_now();
}

TEST_CASE("Stray datagrams get no answer, and a stranger less than it sent",
          "[status][authentication]") {
  using namespace detail;
  const FreePort port;
  const auto configure = [&](Setup& worker) {
    serve_with_token(worker);
    worker.options.init_method = port.init_method();
  };
  LocalCluster workers(1, configure);
  const Descriptor socket =
      connect_datagram_socket({"127.0.0.1", static_cast<uint16_t>(port.number())});
  const Signer stranger("another");
  const Bytes question =
      make_status_envelope(StatusDirection::Question, pack(StatusQuestion{"nonce"}), &stranger);
  Bytes damaged = question;
  std::fill(damaged.begin() + 22, damaged.end(), '\xff');
  const Signer member(kToken);
  const Bytes long_winded = make_status_envelope(
      StatusDirection::Question, pack(StatusQuestion{std::string(1000, 'n')}), &member);
  for (const Bytes& bytes : {long_winded, Bytes(), Bytes("GET / HTTP/1.0\r\n\r\n"),
                             Bytes(9000, 'x'), damaged, question.substr(0, 200), question}) {
    send_datagram(socket, bytes);
  }
  std::optional<Datagram> answer;
  REQUIRE(eventually([&] { return (answer = receive_datagram(socket, 9000)).has_value(); }));
  const StatusEnvelope envelope = open_status_envelope(answer->bytes, StatusDirection::Answer);
  CHECK(unpack<StatusAnswer>(envelope.content).verdict == StatusVerdict::OtherToken);
  CHECK(envelope.signature.empty());
  CHECK(answer->bytes.size() < 100);
  // It answers in order, so any other answer would be here by now.
  CHECK(states_of(job_at(port.init_method())) == "worker0 alive");
  CHECK_FALSE(receive_datagram(socket, 9000));
}

TEST_CASE("With status off, a worker cannot be found", "[status]") {
  const LocalCluster workers(1, [](Setup& worker) { worker.options.status = false; });
  CHECK_FAILS(own_job(), PeerLostError, "neither a worker");
}

}  // namespace tensorcall::test::monitoring
