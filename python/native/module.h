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

/// Returns the handlers that run Python's functions and methods.
Registry python_handlers();
void add_pipeline_handlers(Registry& registry);
/// Says whether grad mode, inference mode and autocast follow this process's calls.
void set_modes_follow(bool follow);

// Each adds its names to the module.
void bind_autograd(py::module_& module);
void bind_batching(py::module_& module);
void bind_calls(py::module_& module);
void bind_futures(py::module_& module);
void bind_pipeline(py::module_& module);
void bind_tools(py::module_& module);
void bind_worker(py::module_& module);

}  // namespace tensorcall::python
