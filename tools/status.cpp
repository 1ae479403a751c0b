// tensorcall-status: shows what the workers of a running job are doing.

#include <cstdlib>
#include <iostream>

#include <tensorcall/monitor/status.h>

#include "command.h"
#include "status_text.h"

namespace {

namespace rpc = tensorcall;

int show_status(int argc, char** argv) {
  rpc::StatusOptions options;
  std::string token_file;
  bool details = false;
  bool prometheus = false;

  CLI::App app(
      "Shows what the workers of a running job are doing. With no ADDRESS and no --pid, it shows "
      "all of your jobs on this host. Exits with 1 if a worker is lost or does not answer.",
      "tensorcall-status");
  app.allow_extras();
  auto* address = app.add_option("ADDRESS", options.init_method,
                                 "Where the job met: tcp://host:port, file:///path or env://");
  tools::add_integer(app, "--pid", options.process,
                     "One of the job's workers here, or their launcher")
      ->excludes(address);
  app.add_option("--token-file,--token_file", token_file,
                 "A file that holds the job's token (the environment's)");
  tools::add_seconds(app, "--timeout", options.timeout, "Seconds that a worker has to answer (2)");
  auto* more = app.add_flag("--details", details, "Add the figures of each function and peer");
  app.add_flag("--prometheus", prometheus, "Print the stats as Prometheus text")->excludes(more);
  if (const auto code = tools::parse(app, argc, argv)) {
    return *code;
  }
  if (const auto extras = app.remaining(); !extras.empty()) {
    tools::refuse_flag(extras.front());
  }
  if (!token_file.empty()) {
    // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread so far.
    ::unsetenv("TENSORCALL_TOKEN");
    ::setenv("TENSORCALL_TOKEN_FILE", token_file.c_str(), 1);
    // NOLINTEND(concurrency-mt-unsafe)
  }

  const tools::Report report = tools::report(rpc::query_status(options), details, prometheus);
  std::cout << report.text;
  return report.shows_trouble ? 1 : 0;
}

}  // namespace

int main(int argc, char** argv) {
  return tools::run("tensorcall-status", show_status, argc, argv);
}
