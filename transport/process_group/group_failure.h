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

/// For a group in which a collective has failed with the text `cause`. Finds out what it can, and
/// closes the group, so that ranks which wait for this one fail too.
GroupFailure abandon_group(c10d::Backend& group, const std::string& cause);

}  // namespace tensorcall::detail
