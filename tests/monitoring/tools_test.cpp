#include <catch2/matchers/catch_matchers_string.hpp>

#include "monitoring/timeline.h"
#include "monitoring/workers.h"
#include "support/files.h"
#include "support/program.h"

namespace tensorcall::test::monitoring {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("tensorcall-status prints a job, escaped, and takes no token as an argument", "[tools]") {
  const FreePort port;
  const ScratchFile token;
  std::ofstream(token.path()) << "secret\n";
  LocalCluster workers(2, [&](Setup& worker) {
    serve(worker);
    worker.options.init_method = port.init_method();
    worker.options.token = "secret";
  });
  workers[0].rpc_sync<&sum>(1, 1, 2);
  const Gate gate = Gate::make();
  const auto stuck = workers[0].rpc_async<awkward>(1, gate);
  REQUIRE(reached_here(gate));
  const auto status = [&](const std::string& flag, const std::string& setting) {
    return Program({STATUS_PROGRAM, port.init_method(), "--timeout=30", flag}, {setting}).finish();
  };

  const Finished shown = status("--details", "TENSORCALL_TOKEN=secret");
  CHECK(shown.exit_code == 0);
  CHECK_THAT(shown.output, ContainsSubstring("\n1     worker1  alive"));
  CHECK_THAT(shown.output, ContainsSubstring(R"(running  from worker0  a"b\c\x0a\x1b[2J)"));
  CHECK_THAT(shown.output, ContainsSubstring("::sum  made") && !ContainsSubstring("\x1b"));
  CHECK_THAT(status("--prometheus", "TENSORCALL_TOKEN_FILE=" + token.path()).output,
             ContainsSubstring("\ntensorcall_pending_calls{worker=\"worker0\"} 1\n"));

  const Finished refused = status("--token=secret", "TENSORCALL_TOKEN=");
  CHECK(refused.exit_code == 2);
  CHECK_THAT(refused.output, ContainsSubstring("--token-file") && !ContainsSubstring("secret"));

  workers[1].shutdown_now();
  const Finished lost = status("--token-file=" + token.path(), "TENSORCALL_TOKEN=another");
  CHECK(lost.exit_code == 1);
  CHECK_THAT(lost.output, ContainsSubstring("worker1  lost"));
}

TEST_CASE("Streams, queues and names show in the status and in a trace", "[tools]") {
  static constexpr Function<"zeros", Stream<int>()> kZeros;
  const FreePort port;
  const ScratchFolder scratch;
  {
    LocalCluster workers(2, [&](Setup& worker) {
      worker.registry.add<kZeros>([]() -> Stream<int> {
        for (;;) {
          co_yield 0;
        }
      });
      worker.options.init_method = port.init_method();
      worker.options.trace = scratch / "trace";
    });
    auto zeros = workers[0].rpc_stream<kZeros>(1);
    zeros.next().get();
    workers[1].publish("jobs\n", workers[1].make_queue<int>(3));
    workers[0].lookup<Queue<int>>("jobs\n").push(1);
    const auto status = [&](const std::string& flag) {
      return Program({STATUS_PROGRAM, port.init_method(), "--timeout=30", flag}).finish().output;
    };
    CHECK_THAT(status("--details"), ContainsSubstring("worker1  jobs\\x0a  1/3") &&
                                        ContainsSubstring("PUBLISHES\nworker1  jobs\\x0a\n") &&
                                        ContainsSubstring("next of zeros"));
    CHECK_THAT(
        status("--prometheus"),
        ContainsSubstring("\ntensorcall_open_streams{worker=\"worker1\"} 1\n") &&
            ContainsSubstring("\ntensorcall_queue_capacity{worker=\"worker1\",queue=\"jobs"));
    workers[1].unpublish("jobs\n");
  }
  CHECK(Program({TRACE_PROGRAM, scratch / "trace"}).finish().exit_code == 0);
  const Timeline timeline(read_file(scratch / "trace/timeline.json"));
  for (const char* name : {"next of zeros", "Queue::push", "lookup"}) {
    CAPTURE(name);
    CHECK_FALSE(timeline.find("worker0", "call", name).empty());
    CHECK_FALSE(timeline.find("worker1", "handler", name).empty());
  }
}

#ifdef PIPELINE_PROGRAM
TEST_CASE("An unknown log level is refused by name", "[tools]") {
  const Finished run =
      Program({PIPELINE_PROGRAM},
              {"RANK=0", "WORLD_SIZE=3", "MASTER_ADDR=127.0.0.1",
               "MASTER_PORT=" + std::to_string(FreePort().number()), "TENSORCALL_LOG_LEVEL=loud"})
          .finish();
  CHECK(run.exit_code == 1);
  CHECK_THAT(run.output, ContainsSubstring("TENSORCALL_LOG_LEVEL must be debug, info, warning or"));
}

TEST_CASE("A spawned pipeline is found by its launcher, and its stages overlap", "[tools]") {
  const ScratchFolder scratch;
  Program job({PIPELINE_PROGRAM, "--steps", "1000000"},
              {"TENSORCALL_TRACE=" + scratch / "trace", "TENSORCALL_LOG_LEVEL=info"});
  job.wait_for_output("[tensorcall stage2] info: started as rank 2 of 3");
  job.wait_for_output("step 25:");
  const Finished status =
      Program({STATUS_PROGRAM, "--timeout=30", "--pid", std::to_string(job.id())}).finish();
  CHECK(status.exit_code == 0);
  CHECK_THAT(status.output, ContainsSubstring("driver  alive") &&
                                ContainsSubstring("stage2  alive in shutdown()"));
  job.press_ctrl_c();
  job.finish();

  CHECK(Program({TRACE_PROGRAM, scratch / "trace"}).finish().exit_code == 0);
  const Timeline timeline(read_file(scratch / "trace/timeline.json"));
  for (const auto& [category, name] : {std::pair("handler", "::run"), {"backward", "nodes"}}) {
    const auto second = timeline.find("stage2", category, name);
    CAPTURE(category);
    CHECK(std::ranges::any_of(timeline.find("stage1", category, name), [&](const Span& one) {
      return std::ranges::any_of(second, [&](const Span& other) {
        return one.begin < other.end && other.begin < one.end;
      });
    }));
  }
}
#endif

}  // namespace tensorcall::test::monitoring
