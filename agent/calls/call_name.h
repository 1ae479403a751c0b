#pragma once

#include <tensorcall/agent/typed/function.h>

namespace tensorcall::detail {

/// Names the call whose handler this thread runs, in the stats and the trace. It is for a handler
/// that serves many functions. `function` must live for ever.
void name_this_call(const FunctionInfo& function);

}  // namespace tensorcall::detail
