#pragma once

#include <string>
#include <vector>

#include <tensorcall/agent/telemetry/trace_format.h>

namespace tensorcall::detail {

struct WorkerTrace {
  TraceHeader header;
  /// Their times have been put on that worker's wall clock.
  std::vector<TraceEvent> events = {};
};

/// The traces of one job's workers, by id. See `merge_traces`. Adds to `notes` what is amiss.
std::vector<WorkerTrace> read_traces(const std::string& folder, const std::string& job,
                                     std::vector<std::string>& notes);

}  // namespace tensorcall::detail
