#pragma once

#include <tensorcall/rpc/options.h>
#include <tensorcall/transport/connect.h>

// Options, with the environment's values and the defaults filled in. A UsageError names the option
// or variable at fault.

namespace tensorcall::detail {

/// All but the worker's name.
GroupConfig resolve_group(const Options& options);
GroupConfig resolve_dynamic_group(const Options& options);
TransportConfig resolve_transport(const Options& options);

}  // namespace tensorcall::detail
