#pragma once

#include <tensorcall/agent/typed/function.h>

namespace tensorcall::detail {

/// Names the call whose handler this thread runs, in the stats and the trace. It is for a handler
/// that serves many functions. `function` must live for ever.
void name_this_call(const FunctionInfo& function);

/// Only a handler may call these two. The value is empty unless it is a method.
const FunctionInfo& function_of_this_call();
const Value& object_of_this_call();

}  // namespace tensorcall::detail
