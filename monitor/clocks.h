#pragma once

#include <string>
#include <vector>

#include <tensorcall/monitor/trace_file.h>

namespace tensorcall::detail {

/// Puts all events on one clock, counted from the first worker's start.
///
/// Workers on one host share their steady clock. Between hosts the wall clocks are believed, unless
/// a message would then arrive before it left. Such a host is shifted until the quickest messages
/// each way take equally long. Drift is not corrected.
void align_clocks(std::vector<WorkerTrace>& traces, std::vector<std::string>& notes);

}  // namespace tensorcall::detail
