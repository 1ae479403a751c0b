#pragma once

// What differs between the libraries that supply collectives.

#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tensorcall/transport/time.h>

namespace tensorcall::detail {

class Rendezvous;

// Each needs a build that has its library. `timeout` is that of a collective; zero
// is unlimited.

/// A group of all processes of this MPI job.
c10::intrusive_ptr<c10d::Backend> connect_mpi(Duration timeout);
/// A group of the rendezvous' members, each on its current CUDA device.
c10::intrusive_ptr<c10d::Backend> connect_nccl(Rendezvous& rendezvous, Duration timeout);

bool built_with_mpi();
bool built_with_nccl();

struct GroupFailure {
  bool timed_out = false;
  /// The ranks whose connections had closed, where the backend shows that.
  std::vector<int> lost = {};
};

/// For a group in which a collective has failed with the text `cause`. Finds out what it can, and
/// closes the group, so that ranks which wait for this one fail too.
GroupFailure abandon_group(c10d::Backend& group, const std::string& cause);

}  // namespace tensorcall::detail
