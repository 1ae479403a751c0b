#pragma once

#include <memory>

#include <tensorcall/agent/registry.h>

#include "rl_cartpole/policy.h"

namespace cartpole {

/// Lets a worker host a layer of a split policy.
void add_policy_layers(tensorcall::Registry& registry);

/// A policy whose two layers live on these ranks, with weights drawn from their generators.
std::unique_ptr<Policy> make_split_policy(int hidden_rank, int output_rank);

}  // namespace cartpole
