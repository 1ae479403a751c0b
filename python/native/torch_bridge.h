#pragma once

// All that the extension needs of libtorch_python. Its headers take long to compile and change from
// release to release, so only torch_bridge.cpp includes them.

#include <exception>
#include <functional>
#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "gil.h"

namespace tensorcall::python {

// These need the GIL.
bool is_tensor(py::handle object);
/// Throws a TypeError unless the object is a tensor.
const at::Tensor& tensor_of(py::handle object);
/// None becomes an undefined tensor in these two.
at::Tensor tensor_or_none(py::handle object);
std::vector<at::Tensor> tensors_of(const py::iterable& objects);
/// An undefined tensor becomes None.
py::object wrap(at::Tensor tensor);

/// Calls `step`. If torch reports that Python code in it has raised, this throws that exception as
/// pybind11 does, with its text. It does not need the GIL.
void with_python_errors(c10::function_ref<void()> step);

/// Calls libtorch's `backward()`, which a context's pass can take over, unlike that of Python. The
/// caller must not hold the GIL.
void libtorch_backward(const std::vector<at::Tensor>& roots,
                       const std::vector<at::Tensor>& gradients, bool retain_graph,
                       bool create_graph, const std::vector<at::Tensor>& inputs);

/// The part of a `torch.futures.Future` that torch's C++ code waits on. Completing it runs its
/// callbacks, and must be done without the GIL.
class TorchFuture {
 public:
  /// This needs the GIL.
  explicit TorchFuture(py::handle future);

  /// `value` is called, with the GIL, only if someone asks torch for the value.
  void set_value(std::function<py::object()> value) const;
  void set_error(std::exception_ptr error) const;
  /// Returns once it is marked as done, which is before its callbacks run.
  void wait() const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace tensorcall::python
