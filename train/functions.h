#pragma once

#include <tensorcall/agent/typed/registry.h>

namespace tensorcall::detail {

/// The user's registry, and what every worker serves for modules, optimizers and pipelines.
Registry with_training_functions(Registry registry);

}  // namespace tensorcall::detail
