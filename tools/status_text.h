#pragma once

#include <string>
#include <vector>

#include <tensorcall/monitor/status.h>

namespace tools {

/// Tables for a terminal, in which all text from the workers is escaped.
std::string describe(const tensorcall::JobStatus& job, bool with_details);

struct Report {
  std::string text;
  /// A worker is lost, or does not answer.
  bool shows_trouble = false;
};

/// Returns what tensorcall-status prints. Throws if there is no job, or several for Prometheus.
Report report(const std::vector<tensorcall::JobStatus>& jobs, bool with_details, bool prometheus);

}  // namespace tools
