#pragma once

// What the Python extension needs in order to fit torch's Python hooks and functions into a pass.

#include <c10/util/FunctionRef.h>

namespace tensorcall::detail {

/// Returns whether this thread is running a node, or a hook, of a context's pass.
bool is_running_node();

/// Calls `step`, which runs at most one node with its hooks, and may translate what it throws.
using StepWrapper = void (*)(c10::function_ref<void()> step);

/// Makes all passes of this process take their steps through `wrapper`.
void set_step_wrapper(StepWrapper wrapper);
/// Calls `step`, through the wrapper if there is one.
void take_step(c10::function_ref<void()> step);

}  // namespace tensorcall::detail
