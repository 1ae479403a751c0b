#pragma once

#include <cstddef>
#include <filesystem>
#include <iosfwd>
#include <string>
#include <vector>

namespace tensorcall {

struct TraceSummary {
  /// The job's id, with which its files start.
  std::string job;
  size_t workers = 0;
  size_t slices = 0;
  /// What is missing from the timeline, or was left out or shifted. Safe to print.
  std::vector<std::string> notes = {};
};

/// Writes what one job's workers recorded in `folder` as a timeline for Perfetto, in the JSON trace
/// event format. The job may still be running. With an empty `job` it takes the latest to start.
///
/// Throws a UsageError, and writes nothing, if the folder has no trace of that job.
TraceSummary merge_traces(const std::filesystem::path& folder, std::ostream& timeline,
                          const std::string& job = {});

}  // namespace tensorcall
