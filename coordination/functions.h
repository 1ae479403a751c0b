#pragma once

#include <tensorcall/agent/typed/registry.h>

namespace tensorcall::detail {

/// Adds the handlers that streams, queues and names need on every worker.
void add_coordination_functions(Registry& registry);

}  // namespace tensorcall::detail
