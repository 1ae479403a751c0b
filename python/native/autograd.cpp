// Contexts and their passes.

#include <pybind11/stl.h>

#include <c10/util/ScopeExit.h>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/autograd/replace_gradient.h>
#include <tensorcall/autograd/running_pass.h>

#include "module.h"
#include "torch_bridge.h"

namespace tensorcall::python {
namespace {

/// Holds an `autograd::Context` or `autograd::Scope` for the length of a `with` block. Its methods,
/// and its destructor, need the GIL.
template <class Guard>
class Block {
 public:
  template <class... Args>
  explicit Block(Args... arguments) {
    const AgentView agent = running_agent();
    without_gil([&] { guard_.emplace(agent, arguments...); });
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { close(); }

  const Guard& guard() const { return guard_.value(); }

  void close() {
    if (guard_) {
      const WithoutGil released;
      guard_.reset();
    }
  }

 private:
  std::optional<Guard> guard_;
};

/// An exception that Python code raises in a node or hook gives the pass's error its text.
void take_step_with_python(c10::function_ref<void()> step) {
  keep_thread_state();
  try {
    with_python_errors(step);
  } catch (const py::error_already_set& raised) {
    const WithGil gil;
    if (!raised.matches(PyExc_Exception)) {
      note_interruption(raised);  // Ctrl-C must not become an error that a program catches.
    }
    throw std::runtime_error(raised.what());
  }
}

void run_backward(uint64_t context, const py::iterable& roots, bool retain_graph) {
  running_agent();
  const std::vector<at::Tensor> tensors = tensors_of(roots);
  without_gil([&] { autograd::backward(context, tensors, retain_graph); });
}

void run_nested_backward(const py::iterable& roots, const py::iterable& gradients,
                         bool retain_graph, bool create_graph, const py::iterable& inputs) {
  const std::array tensors{tensors_of(roots), tensors_of(gradients), tensors_of(inputs)};
  without_gil(
      [&] { libtorch_backward(tensors[0], tensors[1], retain_graph, create_graph, tensors[2]); });
}

py::dict gradients_in(uint64_t context) {
  running_agent();
  py::dict gradients;
  for (auto& [leaf, gradient] : without_gil([&] { return autograd::gradients(context); })) {
    gradients[wrap(std::move(leaf))] = wrap(std::move(gradient));
  }
  return gradients;
}

}  // namespace

void bind_autograd(py::module_& module) {
  detail::set_step_wrapper(&take_step_with_python);

  using ContextBlock = Block<autograd::Context>;
  py::class_<ContextBlock>(module, "Context")
      .def(py::init())
      .def("id", [](const ContextBlock& self) { return self.guard().id(); })
      .def("close", &ContextBlock::close);
  using ScopeBlock = Block<autograd::Scope>;
  py::class_<ScopeBlock>(module, "InContext")
      .def(py::init<uint64_t>())
      .def("close", &ScopeBlock::close);

  module.def("current_context", [] { return without_gil(&autograd::current_context); });
  module.def("backward", &run_backward);
  module.def("gradients", &gradients_in);
  module.def("is_running_node", &detail::is_running_node);
  module.def("nested_backward", &run_nested_backward);
  module.def("replace_gradient", [](uint64_t context, py::handle leaf, py::handle gradient) {
    const std::array tensors{tensor_of(leaf), tensor_or_none(gradient)};
    without_gil([&] { detail::replace_gradient(context, tensors[0], tensors[1]); });
  });
}

}  // namespace tensorcall::python
