#include <catch2/generators/catch_generators.hpp>

#include <tensorcall/base/log.h>
#include <tensorcall/monitor/status.h>
#include <tensorcall/rpc/settings.h>

#include "startup/backends.h"
#include "support/captured_log.h"
#include "support/echo.h"
#include "support/support.h"
#include "support/variable.h"

namespace tensorcall::test {
namespace {

constexpr const char* kByteOrderMark = "\xef\xbb\xbf";

detail::TransportConfig transport_with(const char* name, const std::string& value,
                                       const Options& options = {}) {
  const Variable variable(name, value);
  return detail::resolve_transport(options);
}

/// Reads every setting, with one variable changed from those of a job of one worker.
void read_settings_with(const char* name, const std::string& value) {
  const Variable rank("RANK", "0");
  const Variable size("WORLD_SIZE", "1");
  const Variable host("MASTER_ADDR", "127.0.0.1");
  const Variable port("MASTER_PORT", "29500");
  const Variable changed(name, value);
  detail::resolve_group({});
  detail::resolve_transport({});
  detail::prepare_monitoring({});
}

}  // namespace

TEST_CASE("The heartbeat timeout is the option's, or the variable's, or 10 s", "[heartbeats]") {
  const auto timeout_with = [](const char* variable, const Options& options) {
    return transport_with("TENSORCALL_HEARTBEAT_TIMEOUT", variable, options).heartbeat_timeout;
  };
  CHECK(timeout_with("", {}) == 10s);
  CHECK(timeout_with("0.5", {}) == 500ms);
  CHECK(timeout_with("0.5 \r", {}) == 500ms);
  CHECK(timeout_with("0.5", {.heartbeat_timeout = 200ms}) == 200ms);
  CHECK_THROWS_AS(timeout_with("10s", {}), UsageError);
}

TEST_CASE("A word is understood in any case, and with space around it") {
  for (const char* name : {"TensorPipe", "TENSORPIPE", " tensorpipe\r"}) {
    CHECK(transport_with("TENSORCALL_BACKEND", name).backend == Backend::TensorPipe);
  }
  for (const char* name : {"ProcessGroup", "process-group", "PROCESS_GROUP "}) {
    CHECK(transport_with("TENSORCALL_BACKEND", name).backend == Backend::ProcessGroup);
  }
  CHECK(transport_with("TENSORCALL_BACKEND", "\r").backend == Backend::Auto);
  for (const char* word : {"True", "yes", "ON", "1\r"}) {
    CHECK(transport_with("TENSORCALL_PIPE_EVERYTHING", word).pipe_everything);
  }
  for (const char* word : {"False", "No", "OFF", "0 "}) {
    CHECK_FALSE(transport_with("TENSORCALL_SAME_HOST_SHORTCUTS", word).same_host_shortcuts);
  }

  const CapturedLog log;
  read_settings_with("TENSORCALL_LOG_LEVEL", "INFO");
  detail::log_debug("worker0", "hidden");
  detail::log_info("worker0", "shown");
  set_log_level(LogLevel::Warning);
  CHECK(log.text() == "[tensorcall worker0] info: shown\n");
}

TEST_CASE("Space and line ends around numbers, addresses and paths are ignored") {
  const std::string end = GENERATE(" ", "\r", "\r\n", "\t");
  const ScratchFolder folder;
  write_file(folder / "token", "secret");
  const Variable rank("RANK", "1" + end);
  const Variable size("WORLD_SIZE", " 2" + end);
  const Variable host("MASTER_ADDR", "head" + end);
  const Variable port("MASTER_PORT", "29501" + end);
  const Variable ports("TENSORCALL_PORT_RANGE", "30000 - 30099" + end);
  const Variable network("TENSORCALL_INTERFACE", "eth0" + end);
  const Variable token("TENSORCALL_TOKEN", end);
  const Variable token_file("TENSORCALL_TOKEN_FILE", folder / "token" + end);
  const Variable trace("TENSORCALL_TRACE", folder / "trace" + end);

  const detail::GroupConfig group = detail::resolve_group({});
  CHECK(group.rank == 1);
  CHECK(group.world_size == 2);
  CHECK(group.store.to_string() == "tcp://head:29501");
  CHECK(group.addressing.port_range->first == 30000);
  CHECK(group.addressing.port_range->last == 30099);
  CHECK(group.addressing.network_interface == "eth0");
  CHECK(group.token == "secret");
  CHECK(detail::prepare_monitoring({}).trace_folder == folder / "trace");

  const detail::GroupConfig given =
      detail::resolve_group({.init_method = "TCP://other:80" + end, .address = "other" + end});
  CHECK(given.store.to_string() == "tcp://other:80");
  CHECK(given.addressing.address == "other");
}

TEST_CASE("A bad setting is quoted with escapes, beside what is allowed") {
  const auto [name, allowed] = GENERATE(table<const char*, const char*>({
      {"TENSORCALL_BACKEND", "auto, tensorpipe or process_group"},
      {"TENSORCALL_LOG_LEVEL", "debug, info, warning or off"},
      {"TENSORCALL_STATUS", "1, true, yes, on, 0, false, no or off"},
      {"TENSORCALL_HEARTBEAT_TIMEOUT", "a number of seconds"},
      {"TENSORCALL_PORT_RANGE", "30000-30099"},
      {"RANK", "an integer"},
      {"MASTER_PORT", "from 1 to 65535"},
  }));
  CHECK_FAILS(read_settings_with(name, "1\x1b[2J"), UsageError, name, allowed, R"('1\x1b[2J')");
}

TEST_CASE("A token is the same from a file, a variable or the option, however it was saved",
          "[authentication]") {
  using namespace std::string_literals;
  const ScratchFile file;
  const auto token_with = [](const char* name, const std::string& value,
                             const std::optional<std::string>& option = {}) {
    const Variable unset("TENSORCALL_TOKEN", "");
    const Variable variable(name, value);
    return detail::resolve_group(
               {.rank = 0, .world_size = 1, .init_method = "tcp://head:80", .token = option})
        .token;
  };
  for (const std::string& text : {"a b\n"s, "a b\r\n"s, "a b \r"s, kByteOrderMark + "a b"s,
                                  kByteOrderMark + "\r\na b\r\n"s}) {
    write_file(file.path(), text);
    CHECK(token_with("TENSORCALL_TOKEN_FILE", file.path()) == "a b");
    CHECK(token_with("TENSORCALL_TOKEN", text) == "a b");
    CHECK(token_with("TENSORCALL_TOKEN", "another", text) == "a b");
  }
  // Windows PowerShell redirects output as UTF-16.
  for (const std::string& text : {"\xff\xfex\0y\0\r\0\n\0"s, "\xfe\xff\0x\0y\0\n"s}) {
    write_file(file.path(), text);
    CHECK(token_with("TENSORCALL_TOKEN_FILE", file.path()) == "xy");
  }
}

TEST_CASE("Workers whose tokens differ in a line end meet, and show their status",
          "[authentication]") {
  const Variable backend("TENSORCALL_BACKEND", any_backend());
  const FreePort port;
  LocalCluster workers(2, [&](Setup& worker) {
    worker.registry.add<&echo_with_note>();
    worker.options.init_method = port.init_method();
    worker.options.startup_timeout = 10s;
    worker.options.token = worker.rank == 0 ? "secret\n" : kByteOrderMark + std::string("secret");
  });
  CHECK(serves(workers[0], 1));
  const auto jobs = query_status(
      {.init_method = port.init_method() + "\r", .token = "secret\r\n", .timeout = kPatience});
  CHECK(jobs.at(0).workers.at(1).state == WorkerState::Alive);
}

}  // namespace tensorcall::test
