#pragma once

#include <tensorcall/rpc/rpc.h>

#include "rl_cartpole/flags.h"

namespace cartpole {

/// The agent of a dynamic group: it trains with whichever observers are there. Returns whether
/// CartPole was solved.
bool lead_elastic_run(const Flags& flags, const tensorcall::Registry& registry);

/// An observer in that group, until the agent goes. Throws unless it left in good order.
void join_elastic_run(const Flags& flags, const tensorcall::Registry& registry);

}  // namespace cartpole
