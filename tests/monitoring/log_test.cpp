#include <future>
#include <mutex>

#include <c10/util/ScopeExit.h>
#include <c10/util/thread_name.h>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <tensorcall/base/log.h>

#include "monitoring/workers.h"
#include "support/captured_log.h"

namespace tensorcall::test::monitoring {
namespace {

using Catch::Matchers::ContainsSubstring;

/// Declare it after whatever a sink uses.
auto restore_log_at_end() {
  return c10::make_scope_exit([] {
    set_log_sink({});
    set_log_level(LogLevel::Warning);
  });
}

void run_small_job(std::optional<LogLevel> level) {
  LocalCluster workers(2, [&](Setup& worker) {
    serve(worker);
    worker.options.log_level = level;
  });
  workers[0].rpc_sync<&sum>(1, 1, 2);
}

}  // namespace

TEST_CASE("A job that goes well logs nothing, unless it is asked to", "[log]") {
  const auto restore = restore_log_at_end();
  const CapturedLog log;
  run_small_job(std::nullopt);
  CHECK_THAT(log.text(), !ContainsSubstring("[tensorcall"));

  run_small_job(LogLevel::Info);
  CHECK_THAT(log.text(), ContainsSubstring("[tensorcall worker1] info: started as rank 1 of 2"));
  CHECK_THAT(log.text(), ContainsSubstring(uses_process_group() ? "on the process_group backend"
                                                                : "on the tensorpipe backend"));
  CHECK_THAT(log.text(), ContainsSubstring("[tensorcall worker0] info: has stopped\n"));
  CHECK_THAT(log.text(), !ContainsSubstring("debug:") && !ContainsSubstring("lost"));

  set_log_level(LogLevel::Off);
  detail::log_warning("worker0", "unheard");
  CHECK_THAT(log.text(), !ContainsSubstring("unheard"));
}

TEST_CASE("A sink gets links, joins and losses on a thread of its own", "[log]") {
  needs_tensorpipe_backend();
  std::string lines;
  const auto restore = restore_log_at_end();
  const CapturedLog log;
  set_log_level(LogLevel::Debug);
  set_log_sink([&](const LogRecord& record) {
    lines += c10::getThreadName() + (record.level == LogLevel::Debug ? " debug " : " info ") +
             record.worker + ": " + record.text + "\n";
  });
  {
    const FreePort port;
    const Agent host = newcomer("host", port.init_method()).start();
    newcomer("guest", port.init_method()).start().shutdown_now();
    REQUIRE(eventually([&] { return host.get_workers().size() == 1; }));
  }
  set_log_sink({});
  CHECK_THAT(lines, ContainsSubstring("tensorcall-log debug guest: opened a ring link with host"));
  CHECK_THAT(lines, ContainsSubstring("tensorcall-log info host: guest has joined as rank 1"));
  CHECK_THAT(lines, ContainsSubstring("tensorcall-log info host: guest was lost: "));
  CHECK_THAT(log.text(), !ContainsSubstring("[tensorcall"));
}

TEST_CASE("A sink that blocks holds up no call, and hears how much it missed", "[log]") {
  std::promise<void> go;
  const std::shared_future<void> gone = go.get_future();
  std::vector<std::string> texts;
  std::atomic<bool> is_blocked = false;
  LocalCluster workers(2, serve);
  const auto restore = restore_log_at_end();
  set_log_level(LogLevel::Debug);
  set_log_sink([&](const LogRecord& record) {
    is_blocked = true;
    gone.wait_for(kPatience);
    if (record.worker == "flood") {
      texts.push_back(record.text);
    }
  });
  detail::log_warning("flood", "first");
  // A record that left the queue in the middle of the flood would split the count in two.
  CHECK(eventually([&] { return is_blocked.load(); }));
  CHECK(workers[0].rpc_sync<&sum>(1, 1, 2) == 3);
  constexpr size_t kLines = 10'000;
  for (size_t line = 0; line < kLines; ++line) {
    detail::log_warning("flood", "more");
  }
  go.set_value();
  set_log_sink({});
  REQUIRE(texts.size() > 2);
  CHECK(texts.front() == "first");
  CHECK_THAT(texts.back(), ContainsSubstring(std::to_string(kLines - (texts.size() - 2)) +
                                             " lines were dropped"));
}

TEST_CASE("What a sink throws away goes to standard error", "[log]") {
  const auto restore = restore_log_at_end();
  const CapturedLog log;
  set_log_sink([](const LogRecord&) { throw std::runtime_error("full"); });
  detail::log_warning("worker0", "one");
  detail::log_warning("worker0", "two");
  set_log_sink({});
  CHECK(log.text() ==
        "[tensorcall worker0] one (the log's sink threw: full)\n"
        "[tensorcall worker0] two (the log's sink threw: full)\n");
}

TEST_CASE("Sinks can be replaced while lines flow, and by themselves", "[log]") {
  constexpr int kLines = 2000;
  int heard = 0;
  std::atomic<int> current = 0;
  bool was_called_late = false;
  const auto restore = restore_log_at_end();
  const auto sink = [&](int number) {
    return [&, number](const LogRecord&) {
      ++heard;
      was_called_late = was_called_late || number < current;
    };
  };
  set_log_sink([&](const LogRecord&) { set_log_sink(sink(0)); });
  detail::log_warning("worker0", "replace yourself");
  detail::flush_log();
  set_log_sink(sink(0));
  auto logging = std::async(std::launch::async, [] {
    for (int line = 0; line < kLines; ++line) {
      detail::log_warning("worker0", "line");
    }
  });
  for (int number = 1; logging.wait_for(0s) != std::future_status::ready; ++number) {
    set_log_sink(sink(number));
    current = number;
  }
  set_log_sink({});
  CHECK(heard == kLines);
  CHECK_FALSE(was_called_late);
}

}  // namespace tensorcall::test::monitoring
