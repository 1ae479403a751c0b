// The work of the commands that the package installs. Python reads their flags.

#include <pybind11/stl.h>
#include <sstream>

#include <tensorcall/launch/launch.h>
#include <tensorcall/monitor/status.h>
#include <tensorcall/monitor/trace.h>

#include "../../tools/status_text.h"
#include "module.h"

namespace tensorcall::python {
namespace {

int launch_workers(const std::vector<std::string>& command, const py::dict& given) {
  LaunchOptions options;
  const auto read = [&]<class T>(const char* key, T& field) {
    if (given.contains(key)) {
      field = given[key].cast<T>();
    }
  };
  read("nproc_per_node", options.nproc_per_node);
  read("nnodes", options.nnodes);
  read("node_rank", options.node_rank);
  read("master_addr", options.master_addr);
  read("master_port", options.master_port);
  read("token_file", options.token_file);
  read("threads_per_worker", options.threads_per_worker);
  read("prefix_output", options.prefix_output);
  read("elastic", options.elastic);
  if (given.contains("grace_period")) {
    options.grace_period = std::chrono::ceil<std::chrono::milliseconds>(
        duration_of(given["grace_period"].cast<double>()));
  }
  return without_gil([&] { return launch(options, command); });
}

/// Returns the text, and whether a worker is in trouble.
std::pair<std::string, bool> report_status(const std::string& address, std::optional<int64_t> pid,
                                           double seconds, bool details, bool prometheus) {
  const StatusOptions options{address, pid, {}, duration_of(seconds)};
  const tools::Report report =
      without_gil([&] { return tools::report(query_status(options), details, prometheus); });
  return {report.text, report.shows_trouble};
}

/// Returns the timeline, and then the fields of its summary.
py::tuple merge(const std::string& folder, const std::string& job) {
  std::ostringstream timeline;
  const TraceSummary summary = without_gil([&] { return merge_traces(folder, timeline, job); });
  return py::make_tuple(py::bytes(timeline.str()), summary.job, summary.workers, summary.slices,
                        summary.notes);
}

}  // namespace

void bind_tools(py::module_& module) {
  module.def("launch", &launch_workers);
  module.def("status", &report_status);
  module.def("merge_traces", &merge);
}

}  // namespace tensorcall::python
