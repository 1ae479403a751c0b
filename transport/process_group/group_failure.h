#pragma once

#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace tensorcall::detail {

struct GroupFailure {
  bool timed_out = false;
  /// The ranks whose connections had closed, where the backend shows that.
  std::vector<int> lost = {};
};

/// Closes a group in which a collective has failed with the text `cause`, so that ranks which wait
/// for this one fail too. Returns what the backend shows of the failure.
GroupFailure abandon_group(c10d::Backend& group, const std::string& cause);

}  // namespace tensorcall::detail
