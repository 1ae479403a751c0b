#pragma once

#include <memory>

#include <tensorcall/agent/typed/registry.h>

#include "common/devices.h"
#include "rl_cartpole/policy.h"

namespace cartpole {

/// Lets a worker host a layer of a split policy.
void add_policy_layers(tensorcall::Registry& registry);

/// A policy whose two layers live on these ranks, with weights drawn from their generators.
/// It is for rank 0, which needs a device map to both unless all is on the CPU.
std::unique_ptr<Policy> make_split_policy(int hidden_rank, int output_rank,
                                          const examples::Devices& devices);

}  // namespace cartpole
