#pragma once

#include <tensorcall/agent/typed/registry.h>

namespace tensorcall::detail {

/// The user's registry, and what every worker serves for optimizers, pipelines and step locks.
Registry with_training_functions(Registry registry);

}  // namespace tensorcall::detail
