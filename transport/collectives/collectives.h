#pragma once

// MPI and NCCL are each in a small library of their own, which is loaded when it is first asked
// for. Merely loading Open MPI can install signal handlers and memory hooks, and a program that
// does not use it should neither get those nor need it to be installed.

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tensorcall/base/time.h>

namespace tensorcall::detail {

class Rendezvous;

// Each needs a build that has its library. `timeout` limits each collective; zero is unlimited.

/// Returns a group of all processes of this MPI job.
c10::intrusive_ptr<c10d::Backend> connect_mpi(Duration timeout);
/// Returns a group of the rendezvous' members, each on its current CUDA device.
c10::intrusive_ptr<c10d::Backend> connect_nccl(Rendezvous& rendezvous, Duration timeout);

bool built_with_mpi();
bool built_with_nccl();

struct PluginRequest {
  /// The timeout of each collective.
  std::chrono::milliseconds timeout = {};
  /// This is null for MPI, whose ranks have met already.
  Rendezvous* rendezvous = nullptr;
};

}  // namespace tensorcall::detail

/// Each plug-in defines this function.
extern "C" void tensorcall_make_group(const tensorcall::detail::PluginRequest& request,
                                      c10::intrusive_ptr<c10d::Backend>& group);
