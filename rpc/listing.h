#pragma once

#include <tensorcall/agent/typed/registry.h>

namespace tensorcall::detail {

/// Adds the function through which a worker in another language learns what `all` holds, and which
/// of it is the user's.
void add_listing(Registry& all, const Registry& users);

}  // namespace tensorcall::detail
