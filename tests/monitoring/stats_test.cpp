#include <cmath>
#include <random>
#include <regex>
#include <set>

#include <catch2/matchers/catch_matchers_string.hpp>

#include <tensorcall/agent/calls/histogram.h>
#include <tensorcall/monitor/prometheus.h>

#include "monitoring/workers.h"

namespace tensorcall::test::monitoring {
namespace {

using Catch::Matchers::ContainsSubstring;

constexpr Function<"absent.one", void()> absent_one;
constexpr Function<"absent.two", void()> absent_two;

Future<int64_t> fail_later(Gate gate) {
  co_await pass_later(gate);
  throw std::runtime_error("too late");
}

}  // namespace

TEST_CASE("Both sides count each function's calls, errors and bytes", "[stats]") {
  LocalCluster workers(2, serve);
  for (int call = 0; call < 10; ++call) {
    workers[0].rpc_sync<&sum>(1, 1, 2);
  }
  workers[0].rpc_sync<&sum>(0, 1, 2);
  workers[0].rpc_sync<&doubled>(1, torch::ones({100'000}));
  CHECK_THROWS_AS(workers[0].rpc_sync<&fail_with>(1, "no"), RemoteError);
  CHECK_THROWS_AS(workers[0].rpc_sync<absent_one>(1), ProtocolError);
  CHECK_THROWS_AS(workers[0].rpc_sync<absent_two>(1), ProtocolError);
  const Stats caller = settled_stats(workers[0]);
  const Stats callee = settled_stats(workers[1]);

  CHECK(caller.worker == WorkerInfo{"worker0", 0});
  CHECK(function_named(caller, "::sum").made.calls == 11);
  CHECK(function_named(caller, "::sum").made.errors == 0);
  CHECK(function_named(caller, "::sum").handled.calls == 1);
  CHECK(function_named(callee, "::sum").handled.calls == 10);
  CHECK(function_named(callee, "::sum").handled.errors == 0);
  CHECK(function_named(caller, "::fail_with").made.errors == 1);
  CHECK(function_named(callee, "::fail_with").handled.errors == 1);
  CHECK(function_named(caller, "absent.one").made.errors == 1);
  CHECK(function_named(callee, "(unknown)").handled.errors == 2);
  CHECK(callee.functions.size() == 4);

  const CallStats large = function_named(caller, "::doubled").made;
  CHECK(large.bytes_sent / 1000 == 400);
  CHECK(large.bytes_received / 1000 == 400);

  const CallStats made = caller.peers.at(1).made;
  const CallStats handled = callee.peers.at(0).handled;
  CHECK(caller.peers.at(1).worker.name == "worker1");
  CHECK(std::pair(made.calls, made.errors) == std::pair<uint64_t, uint64_t>(14, 3));
  CHECK(std::pair(handled.calls, handled.errors) == std::pair(made.calls, made.errors));
  CHECK(made.bytes_sent == handled.bytes_received);
  CHECK(made.bytes_received == handled.bytes_sent);
  CHECK(made.latency.p50 > 0ns);
  CHECK(made.latency.max >= large.latency.max);
}

TEST_CASE("Constructors, methods, fetches and barriers are counted by name", "[stats]") {
  LocalCluster workers(2, [](Setup& worker) {
    serve(worker);
    worker.registry.add<&fail_later>();
  });
  const auto object = workers[0].remote<Tracked>(1, int64_t{7});
  CHECK(object.rpc_sync<&Tracked::value>() == 7);
  CHECK(object.remote<&Tracked::value>().to_here() == 7);
  const Gate gate = Gate::make();
  const auto doomed = workers[0].remote<&fail_later>(1, gate);
  REQUIRE(reached_here(gate));
  CHECK(function_named(workers[1].stats(), "::fail_later").handled.in_flight == 1);
  open_gate(gate);
  workers.on_each([](Agent& agent) { agent.barrier(); });

  const Stats owner = settled_stats(workers[1]);
  CHECK(function_named(settled_stats(workers[0]), "Tracked::value").made.calls == 2);
  CHECK(function_named(owner, "Tracked::value").handled.calls == 2);
  CHECK(function_named(owner, "Tracked").handled.calls == 1);
  CHECK(function_named(owner, "to_here").handled.calls == 1);
  CHECK(function_named(owner, "barrier").handled.calls == 1);
  CHECK(function_named(owner, "::fail_later").handled.errors == 1);
  CHECK(owner.peers.at(0).handled.errors == 1);
}

TEST_CASE("Calls behind a stuck handler show as queued, oldest first", "[stats]") {
  LocalCluster workers(2, [](Setup& worker) {
    serve(worker);
    worker.options.num_worker_threads = 1;
  });
  const Gate gate = Gate::make();
  const auto stuck = workers[0].rpc_async<&occupy>(1, gate);
  REQUIRE(reached_here(gate));
  std::vector<Future<int64_t>> behind;
  behind.reserve(40);
  for (int call = 0; call < 40; ++call) {
    behind.push_back(workers[0].rpc_async<&sum>(1, 1, 2));
  }
  Stats callee;
  REQUIRE(eventually([&] { return (callee = workers[1].stats()).queued_tasks == 40; }));
  CHECK(callee.busy_threads == 1);
  CHECK(function_named(callee, "::sum").handled.queued == 40);
  CHECK(callee.peers.at(0).handled.in_flight == 41);
  REQUIRE(callee.oldest_calls.size() == 17);
  CHECK_THAT(callee.oldest_calls[0].function, ContainsSubstring("occupy"));
  CHECK(callee.oldest_calls[0].peer == "worker0");
  CHECK(callee.oldest_calls[0].state == CallState::Running);
  CHECK(callee.oldest_calls[1].state == CallState::Queued);
  CHECK(workers[0].stats().peers.at(1).made.in_flight == 41);

  CHECK_THROWS_AS(workers[0].rpc_sync<&own_name>({1, 20ms}), TimeoutError);
  open_gate(gate);
  const CallStats timed_out = function_named(settled_stats(workers[0]), "::own_name").made;
  CHECK(timed_out.errors == 1);
  CHECK(timed_out.latency.p50 >= 20ms);
  const Stats after = settled_stats(workers[1]);
  CHECK(function_named(after, "::sum").handled.time_queued >= 40 * 20ms);
  CHECK(function_named(after, "::occupy").handled.latency.max >= 20ms);
}

TEST_CASE("A peer's entry names the link and the channels in use", "[stats][paths]") {
  LocalCluster workers(2, serve);
  const auto path = [&] { return workers[0].stats().peers.at(1).path; };
  const auto channels = [&] {
    std::vector<std::string> names;
    std::ranges::transform(path().channels, std::back_inserter(names),
                           [](TensorChannel channel) { return to_string(channel); });
    return detail::join(names);
  };
  CHECK(workers[0].stats().peers.at(0).path.link == LinkKind::Local);
  if (uses_process_group()) {
    CHECK(path().link == LinkKind::ProcessGroup);
    CHECK(channels() == "process_group");
    return;
  }
  CHECK(path().link == LinkKind::None);
  workers[0].rpc_sync<&sum>(1, 1, 2);
  CHECK(path().link == (allows_shortcuts() ? LinkKind::Ring : LinkKind::Socket));
  CHECK(channels().empty());
  workers[0].rpc_sync<&doubled>(1, torch::ones({100'000}));
  workers[0].rpc_sync<&doubled>(1, torch::ones({1'000'000}));
  // A sandbox may deny the reads.
  CHECK(channels() == (workers[0].stats().traffic.direct_bytes > 0 ? "cma, direct_read" : "basic"));
}

TEST_CASE("Members that have gone from a dynamic group share one entry", "[stats]") {
  needs_tensorpipe_backend();
  const FreePort port;
  const Agent host = newcomer("host", port.init_method()).start();
  for (int visit = 0; visit < 5; ++visit) {
    const Agent guest = newcomer("guest" + std::to_string(visit), port.init_method()).start();
    guest.rpc_sync<&sum>("host", 1, 2);
    host.rpc_sync<&sum>(guest.get_worker_info().name, 1, 2);
  }
  REQUIRE(eventually([&] { return host.stats().peers.size() == 2; }));
  const PeerStats gone = settled_stats(host).peers.front();
  CHECK(gone.worker == WorkerInfo{"(gone)", -1});
  CHECK(gone.made.calls == 5);
  CHECK(gone.handled.calls == 5);
}

TEST_CASE("Percentiles are within their stated error at any scale", "[stats]") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat.
  for (int power = 0; power < 14; ++power) {
    const double scale = 30 * std::pow(7, power);
    detail::Histogram histogram;
    std::vector<int64_t> times(1000);
    for (int64_t& time : times) {
      time = std::llround(scale * std::lognormal_distribution(0.0, 1.0)(random));
      histogram.add(std::chrono::nanoseconds(time));
    }
    std::ranges::sort(times);
    const Latency latency = histogram.summary();
    for (const auto& [given, exact] : {std::pair(latency.p50, times[499]),
                                       {latency.p90, times[899]},
                                       {latency.p99, times[989]}}) {
      CHECK(std::abs(given.count() - exact) <= std::max<int64_t>(exact * 7 / 100, 16));
    }
    CHECK(latency.max.count() == times.back());
  }
  CHECK(detail::Histogram().summary().p99 == 0ns);
}

TEST_CASE("Prometheus text has the bytes of devices' tensors", "[stats]") {
  const std::string text = to_prometheus(
      Stats{.traffic = {.device_bytes = 5, .staged_bytes = 7}, .worker = {"only", 0}});
  const std::string metric = R"(tensorcall_sent_device_bytes_total{worker="only",way=)";
  CHECK_THAT(text, ContainsSubstring(metric + "\"device_channel\"} 5\n"));
  CHECK_THAT(text, ContainsSubstring(metric + "\"staged\"} 7\n"));
}

TEST_CASE("Prometheus text types each metric once, and escapes names", "[stats]") {
  LocalCluster workers(2, serve);
  const Gate gate = Gate::make();
  open_gate(gate);
  workers[0].rpc_sync<awkward>(1, gate);
  const std::string text = to_prometheus({settled_stats(workers[0]), settled_stats(workers[1])});

  const std::string labels = R"({worker="worker1",function="a\"b\\c\\x0a\\x1b[2J\\xff é",)"
                             R"(side="handled"})";
  CHECK_THAT(text, ContainsSubstring("\ntensorcall_function_calls_total" + labels + " 1\n"));
  CHECK_THAT(text, ContainsSubstring("_latency_seconds_count" + labels + " 1\n"));
  const std::regex type("# TYPE (\\w+) (counter|gauge|summary)");
  const std::regex sample(
      R"re((\w+?)(_sum|_count)?\{(\w+="([^"\\]|\\["\\n])*",?)+\} [0-9.e+-]+)re");
  std::set<std::string> seen;
  std::string metric;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    CAPTURE(line);
    if (std::smatch match; std::regex_match(line, match, type)) {
      metric = match[1];
      CHECK(seen.insert(metric).second);
      CHECK(metric.ends_with("_total") == (match[2] == "counter"));
    } else if (!line.starts_with("# HELP ")) {
      REQUIRE(std::regex_match(line, match, sample));
      CHECK(match[1] == metric);
      CHECK(seen.insert(line.substr(0, line.rfind(' '))).second);
    }
  }
}

}  // namespace tensorcall::test::monitoring
