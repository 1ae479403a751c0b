// The process group of the examples that replicate a model.
#pragma once

#include <string>
#include <vector>

#include <c10/core/DeviceGuard.h>

#include <tensorcall/rpc/process_group.h>

#include "common/command_line.h"

namespace examples {

struct ReplicaFlags : CommonFlags {
  std::string collectives = "gloo";
};

inline void add_collectives(CommandLine& line, ReplicaFlags& flags,
                            const std::vector<std::string>& choices, const std::string& help) {
  line.add_text("--collectives", flags.collectives, choices, help);
  line.add_rule([&flags] { return flags.collectives == "nccl" && !flags.devices.of(0).is_cuda(); },
                "--collectives nccl needs --device cuda");
}

/// The group of the ranks below `options.world_size`, over the collectives that the flags name.
inline c10::intrusive_ptr<c10d::Backend> join_replicas(const ReplicaFlags& flags, int rank,
                                                       const tensorcall::Options& options) {
  using tensorcall::Collectives;
  if (flags.collectives == "nccl") {
    const c10::DeviceGuard current(flags.devices.of(rank));  // The group is bound to this GPU.
    return tensorcall::init_process_group(Collectives::Nccl, options);
  }
  return tensorcall::init_process_group(
      flags.collectives == "mpi" ? Collectives::Mpi : Collectives::Gloo, options);
}

}  // namespace examples
