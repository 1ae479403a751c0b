#pragma once

// MPI and NCCL are each in a small library of their own, which is loaded when it is first asked
// for. Merely loading Open MPI can install signal handlers and memory hooks, and a program that
// does not use it should neither get those nor need it to be installed.

#include <chrono>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tensorcall/transport/store.h>

namespace tensorcall::detail {

struct PluginRequest {
  /// Of each collective.
  std::chrono::milliseconds timeout = {};
  // MPI has its own.
  StorePtr store = {};
  int rank = 0;
  int world_size = 0;
};

}  // namespace tensorcall::detail

/// What each such library defines.
extern "C" void tensorcall_make_group(const tensorcall::detail::PluginRequest& request,
                                      c10::intrusive_ptr<c10d::Backend>& group);
