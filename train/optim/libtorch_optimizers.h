#pragma once

#include <tensorcall/agent/typed/registry.h>

namespace tensorcall::detail {

/// Serves the optimizers that need no registration.
void add_libtorch_optimizers(Registry& registry);

}  // namespace tensorcall::detail
