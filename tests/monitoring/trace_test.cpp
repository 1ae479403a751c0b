#include <fcntl.h>
#include <filesystem>
#include <set>
#include <sys/stat.h>
#include <unistd.h>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <tensorcall/agent/telemetry/job_label.h>
#include <tensorcall/agent/telemetry/tracer.h>
#include <tensorcall/autograd/autograd.h>
#include <tensorcall/monitor/trace.h>
#include <tensorcall/wire/pack.h>

#include "monitoring/timeline.h"
#include "monitoring/workers.h"
#include "support/captured_log.h"
#include "support/files.h"

namespace tensorcall::test::monitoring {
namespace {

using Catch::Matchers::ContainsSubstring;

struct Merged {
  TraceSummary summary;
  Timeline timeline;

  std::string notes() const { return detail::join(summary.notes); }
};

Merged merge(const std::string& folder, const std::string& job = {}) {
  std::ostringstream json;
  TraceSummary summary = merge_traces(folder, json, job);
  return {std::move(summary), Timeline(json.str())};
}

auto tracing_into(const std::string& folder) {
  return [folder](Setup& worker) {
    serve(worker);
    worker.options.trace = folder;
  };
}

void record_calls(const std::string& folder, int calls) {
  LocalCluster workers(2, tracing_into(folder));
  for (int call = 0; call < calls; ++call) {
    workers[0].rpc_sync<&sum>(1, 1, 2);
  }
}

std::string file_of(const std::string& folder, const std::string& worker) {
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().stem().string().ends_with(worker)) {
      return entry.path();
    }
  }
  throw std::logic_error(worker + " has no trace");
}

/// That each of worker0's calls of `sum` points at a handler on worker1 that ran within it.
void check_arrows(const Timeline& timeline, size_t count) {
  const auto sends = timeline.find("worker0", "send", "::sum");
  const auto calls = timeline.find("worker0", "call", "::sum");
  const auto handlers = timeline.find("worker1", "handler", "::sum");
  REQUIRE(std::tuple(sends.size(), calls.size(), handlers.size()) ==
          std::tuple(count, count, count));
  std::set<std::string> arrows;
  for (size_t i = 0; i < count; ++i) {
    arrows.insert(sends[i].arrow());
    CHECK(sends[i].event.get("flow_out", false));
    CHECK(handlers[i].event.get("flow_in", false));
    CHECK(sends[i].arrow() == handlers[i].arrow());
    CHECK(calls[i].begin <= handlers[i].begin);
    CHECK(calls[i].end >= handlers[i].end);
  }
  CHECK(arrows.size() == count);
}

}  // namespace

TEST_CASE("A trace has calls, handlers, transfers and backward passes", "[trace]") {
  const ScratchFolder scratch;
  const std::string folder = scratch / "made/for/it";
  {
    LocalCluster workers(2, tracing_into(folder));
    for (int call = 0; call < 3; ++call) {
      workers[0].rpc_sync<&sum>(1, 1, 2);
    }
    CHECK_THROWS(workers[0].rpc_sync<&fail_with>(1, "no"));
    const Gate gate = Gate::make();
    const auto first = workers[0].rpc_async<awkward>(1, gate);
    const auto second = workers[0].rpc_async<awkward>(1, gate);
    REQUIRE(reached_here(gate, 2));
    open_gate(gate);
    const at::Tensor leaf = torch::ones({100'000}, torch::requires_grad());
    const autograd::Context context(workers[0]);
    context.backward({workers[0].rpc_sync<&doubled>(1, leaf).sum()});
  }
  const auto [summary, timeline] = merge(folder);
  CHECK(summary.workers == 2);
  CHECK(summary.notes.empty());
  CHECK(summary.slices == timeline.spans.size());
  check_arrows(timeline, 3);
  CHECK(timeline.find("worker0", "call", "::fail_with").at(0).argument("failed") == "true");
  CHECK(timeline.find("worker1", "request", "::fail_with").at(0).argument("peer") == "worker0");

  const auto both = timeline.find("worker0", "call", R"(a"b\c\x0a\x1b[2J\xff é)");
  REQUIRE(both.size() == 2);
  CHECK(both[0].event.get<int>("tid") != both[1].event.get<int>("tid"));

  const Span arguments = timeline.find("worker1", "transfer", "arguments").at(0);
  CHECK(std::stoi(arguments.argument("bytes_received")) / 1000 == 400);
  CHECK(arguments.begin < arguments.end);
  CHECK(timeline.find("worker0", "transfer", "result").size() == 1);
  CHECK_FALSE(timeline.find("worker1", "transfer", "backward message").empty());
  const Span pass = timeline.find("worker0", "backward", "backward").at(0);
  const Span nodes = timeline.find("worker1", "backward", "backward nodes").at(0);
  CHECK(pass.begin < nodes.begin);
  CHECK(nodes.begin < pass.end);
  CHECK(nodes.argument("context") == pass.argument("context"));
}

TEST_CASE("A killed worker's trace shows what it was stuck in", "[trace]") {
  const ScratchFolder scratch;
  const std::string folder = scratch / "trace";
  const FreePort port;
  Process victim(
      [](const Process::Arguments& arguments) {
        Setup setup(1, 2, arguments[0]);
        tracing_into(arguments[1])(setup);
        setup.start().shutdown();
        return 1;
      },
      {port.init_method(), folder});
  Setup setup(0, 2, port.init_method());
  tracing_into(folder)(setup);
  Agent agent = setup.start();
  auto stuck = agent.rpc_async<&wait_at>(1, Gate::make());
  CHECK(eventually([&] {
    const auto handlers = merge(folder).timeline.find("worker1", "handler");
    return !handlers.empty() && handlers[0].end - handlers[0].begin > 100'000;
  }));
  victim.kill();
  CHECK_THROWS_AS(stuck.get(), PeerLostError);
  agent.shutdown_now();

  const Merged merged = merge(folder);
  CHECK(merged.notes() == "the trace of worker1 breaks off: it was killed, or still runs");
  CHECK(merged.timeline.find("worker1", "handler").at(0).argument("unfinished") == "true");
  CHECK(merged.timeline.find("worker0", "call").at(0).argument("failed") == "true");
  CHECK_THAT(merged.timeline.find("worker0", "event").at(0).name, ContainsSubstring("was lost"));
}

TEST_CASE("A file that is cut off or damaged anywhere spoils nothing else", "[trace]") {
  const ScratchFolder scratch;
  const std::string folder = scratch / "trace";
  record_calls(folder, 1);
  const std::string path = file_of(folder, "worker1");
  const std::string whole = read_file(path);
  const std::string job = merge(folder).summary.job;
  for (size_t length = 0; length < whole.size(); length += 5) {
    for (const std::string& tail :
         {std::string(), std::string(99, '\0'), std::string(99, '\xff')}) {
      write_file(path, whole.substr(0, length) + tail);
      const Merged merged = merge(folder, job);
      CAPTURE(length, merged.notes());
      REQUIRE(merged.timeline.find("worker0", "call").size() == 1);
      REQUIRE((!merged.summary.notes.empty() || !tail.empty()));
    }
  }
}

TEST_CASE("Of several jobs in a folder, the latest is merged unless another is named", "[trace]") {
  const ScratchFolder scratch;
  const std::string folder = scratch / "trace";
  CHECK_FAILS(merge(folder), UsageError, "cannot read the folder");
  CHECK_FAILS(merge(scratch / ""), UsageError, "there is no trace in");
  record_calls(folder, 1);
  const std::string earlier = merge(folder).summary.job;
  record_calls(folder, 2);
  check_arrows(merge(folder).timeline, 2);
  CHECK_THAT(merge(folder).notes(), ContainsSubstring(earlier));
  check_arrows(merge(folder, earlier).timeline, 1);
  CHECK_FAILS(merge(folder, "nothing"), UsageError, "no trace of job nothing", earlier);
}

TEST_CASE("An earlier run of a dynamic group at the same file is left out", "[trace]") {
  needs_tensorpipe_backend();
  const ScratchFolder scratch;
  const auto join = [&](const std::string& name) {
    Setup setup = newcomer(name, "file://" + scratch / "store");
    setup.options.trace = scratch / "trace";
    return setup.start();
  };
  join("earlier").shutdown();
  {
    const Agent host = join("host");
    join("guest").rpc_sync<&sum>("host", 1, 2);
    join("guest").rpc_sync<&sum>("host", 1, 2);
  }
  const Merged merged = merge(scratch / "trace");
  CHECK(merged.summary.workers == 3);
  CHECK(merged.timeline.find("guest", "call").size() == 2);
  CHECK_THAT(merged.notes(), ContainsSubstring("earlier runs"));
}

TEST_CASE("A host whose clock is off is moved into place", "[trace]") {
  const ScratchFolder scratch;
  const std::string folder = scratch / "trace";
  record_calls(folder, 5);
  const std::string path = file_of(folder, "worker1");
  Reader in(Message{{}, read_file(path).substr(detail::kTraceMagic.size())});
  auto header = in.read<detail::TraceHeader>();
  header.clock = "another host";
  header.wall_time += std::chrono::nanoseconds(GENERATE(7s, -7s)).count();
  write_file(path, std::string(detail::kTraceMagic) + detail::pack(header) +
                       std::string(in.view(in.remaining())));
  const Merged merged = merge(folder);
  CHECK_THAT(merged.notes(), ContainsSubstring("moved the clock of worker1's host"));
  check_arrows(merged.timeline, 5);
}

TEST_CASE("A disk that never answers does not hold up the end of a trace", "[trace]") {
  const ScratchFolder folder;
  const std::string path =
      folder / (detail::job_label("job") + "-0-solo" + std::string(detail::kTraceExtension));
  REQUIRE(::mkfifo(path.c_str(), 0600) == 0);
  const detail::Descriptor reader(::open(path.c_str(), O_RDONLY | O_NONBLOCK));
  const detail::Membership members(0, {"solo", 0}, false);
  // Its thread outlives the test.
  static auto& tracer = *new detail::Tracer(folder / "", "job", members);
  tracer.record(detail::TraceKind::Join, detail::Clock::now(), 0, 0, 0, std::string(1 << 20, 'x'));
  const CapturedLog log;
  CHECK_FALSE(tracer.close());
  CHECK_THAT(log.text(), ContainsSubstring("gave up waiting"));

  std::array<char, 1 << 16> bytes{};
  CHECK(eventually([&] { return ::read(reader.get(), bytes.data(), bytes.size()) == 0; }));
}

TEST_CASE("A folder that cannot be written is refused, and a full disk only ends the trace",
          "[trace]") {
  const ScratchFolder scratch;
  write_file(scratch / "file", "");
  CHECK_FAILS(LocalCluster(2, tracing_into(scratch / "file/trace")), UsageError,
              "cannot write a trace into the folder", "Not a directory");

  const CapturedLog log;
  LocalCluster workers(1, tracing_into(scratch / "trace"));
  const FileSizeLimit limit(4096);
  CHECK(eventually([&] {
    return workers[0].rpc_sync<&sum>(0, 1, 2) == 3 &&
           log.text().find("so it ends here") != std::string::npos;
  }));
  CHECK(workers[0].rpc_sync<&sum>(0, 1, 2) == 3);
  CHECK_FALSE(merge(scratch / "trace").timeline.spans.empty());
}

}  // namespace tensorcall::test::monitoring
