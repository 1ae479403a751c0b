#pragma once

// c10d process groups: for collectives, and as an agent's transport.

#include <cstdint>
#include <string>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tensorcall/rpc/rpc.h>

namespace tensorcall {

/// The library that carries a process group's collectives.
enum class Collectives : uint8_t { Gloo, Nccl, Mpi };

/// Returns whether this build has those collectives. Gloo is always there.
bool has_collectives(Collectives collectives);

/// A Gloo group of all ranks, for collectives. It meets as `init_rpc` does, and may do so at the
/// same address before or after it, as long as all ranks keep to one order. It needs no agent.
/// `timeout` is that of each collective; zero is unlimited.
c10::intrusive_ptr<c10d::Backend> init_process_group(const Options& options = {},
                                                     Duration timeout = std::chrono::minutes(30));

/// Forms the group over other collectives. Throws a UsageError unless `has_collectives`.
///
/// An NCCL group is bound to this thread's current CUDA device. An MPI group has all processes of
/// the MPI job, which need no meeting place. It initializes MPI if the program has not, and then
/// finalizes it when the program exits with status 0.
c10::intrusive_ptr<c10d::Backend> init_process_group(Collectives collectives,
                                                     const Options& options = {},
                                                     Duration timeout = std::chrono::minutes(30));

/// Starts an agent whose messages go over `group`, which gives the ranks in place of a rendezvous.
/// The group must have `allgather`, and tagged `send` and `recv` of CPU tensors that can be aborted
/// and may fall short of the room given. Use it for nothing else, not even after the agent stops.
Agent init_rpc(const std::string& name, const Registry& registry,
               c10::intrusive_ptr<c10d::Backend> group, const Options& options = {});

}  // namespace tensorcall
