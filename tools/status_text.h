#pragma once

#include <string>

#include <tensorcall/monitor/status.h>

namespace tools {

/// Tables for a terminal, in which all text from the workers is escaped.
std::string describe(const tensorcall::JobStatus& job, bool with_details);

}  // namespace tools
