#pragma once

// Groups from the libraries that are loaded as plug-ins.

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tensorcall/base/time.h>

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

}  // namespace tensorcall::detail
