#pragma once

// What the parts of the extension ask of each other.

#include <memory>
#include <optional>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/rpc/agent.h>

#include "gil.h"

namespace tensorcall::python {

/// Returns the agent of this thread's work, or else that of the process, or else null.
std::shared_ptr<detail::Runtime> agent_if_any();
/// Throws a UsageError if there is none.
AgentView running_agent();

/// Returns a timeout in seconds as the library takes it. Infinity is unlimited, like zero.
Duration duration_of(double seconds);

/// As in torch, this timeout stands for the agent's.
inline constexpr double kUnsetTimeout = -1;
/// A call always has a timeout of its own. Otherwise it would share the deadline of the handler
/// that makes it, and programs written for torch let handlers run on long after their calls time
/// out.
Duration timeout_of(std::optional<double> seconds, const AgentView& agent);

/// Returns the handlers that run Python's functions and methods. `exports` has a name, a signature
/// and a function for each that C++ may call.
Registry python_handlers(const py::list& exports);
void add_pipeline_handlers(Registry& registry);
/// Says whether grad mode, inference mode and autocast follow this process's calls.
void set_modes_follow(bool follow);

// Each adds its names to the module.
void bind_autograd(py::module_& module);
void bind_batching(py::module_& module);
void bind_calls(py::module_& module);
void bind_coordination(py::module_& module);
void bind_futures(py::module_& module);
void bind_pipeline(py::module_& module);
void bind_tools(py::module_& module);
void bind_typed(py::module_& module);
void bind_worker(py::module_& module);

}  // namespace tensorcall::python
