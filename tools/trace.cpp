// tensorcall-trace: merges the files that a job's workers recorded into one timeline.

#include <cerrno>
#include <fstream>
#include <iostream>
#include <sstream>
#include <system_error>

#include <tensorcall/monitor/trace.h>

#include "command.h"

namespace {

int merge(int argc, char** argv) {
  std::string folder;
  std::string output;
  std::string job;
  CLI::App app("Merges what TENSORCALL_TRACE=FOLDER recorded into a timeline for Perfetto.",
               "tensorcall-trace");
  app.add_option("FOLDER", folder, "Holds the files of all the workers")->required();
  app.add_option("-o,--output", output, "The file to write (FOLDER/timeline.json)");
  app.add_option("--job", job, "The id that a job's files start with (the latest job's)");
  if (const auto code = tools::parse(app, argc, argv)) {
    return *code;
  }

  std::stringstream timeline;  // A merge that fails leaves an earlier timeline alone.
  const tensorcall::TraceSummary summary = tensorcall::merge_traces(folder, timeline, job);
  output = output.empty() ? folder + "/timeline.json" : output;
  if (std::ofstream file(output); !(file << timeline.view() << std::flush)) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + output);
  }
  for (const std::string& note : summary.notes) {
    std::cerr << "note: " << note << '\n';
  }
  std::cerr << "Wrote " << output << " (job " << summary.job << ", workers: " << summary.workers
            << ", slices: " << summary.slices << ")\n";
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return tools::run("tensorcall-trace", merge, argc, argv);
}
