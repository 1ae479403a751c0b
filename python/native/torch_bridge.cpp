#include "torch_bridge.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>

namespace tensorcall::python {
namespace {

/// Unpickles nothing until torch asks, so that completing a future does not take the GIL.
class LazyObject final : public c10::ivalue::PyObjectHolder {
 public:
  explicit LazyObject(std::function<py::object()> value) : value_(std::move(value)) {}

  PyObject* getPyObject() override {
    const WithGil gil;
    return value_().ptr();  // What the function holds keeps the object alive.
  }

  c10::InferredType tryToInferType() override { return {c10::PyObjectType::get()}; }

  c10::IValue toIValue(const c10::TypePtr& type, std::optional<int32_t> size) override {
    const WithGil gil;
    return torch::jit::toIValue(value_(), type, size);
  }

  std::string toStr() override {
    const WithGil gil;
    return py::str(value_());
  }

  std::vector<at::Tensor> extractTensors() override {
    const WithGil gil;
    const auto extract = py::module_::import("torch._jit_internal").attr("_extract_tensors");
    return extract(value_()).cast<std::vector<at::Tensor>>();
  }

 private:
  std::function<py::object()> value_;
};

}  // namespace

bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0;
}

const at::Tensor& tensor_of(py::handle object) {
  if (!is_tensor(object)) {
    throw py::type_error(std::string("expected a tensor, not ") + Py_TYPE(object.ptr())->tp_name);
  }
  return THPVariable_Unpack(object.ptr());
}

at::Tensor tensor_or_none(py::handle object) {
  return object.is_none() ? at::Tensor() : tensor_of(object);
}

std::vector<at::Tensor> tensors_of(const py::iterable& objects) {
  std::vector<at::Tensor> tensors;
  for (const py::handle object : objects) {
    tensors.push_back(tensor_or_none(object));
  }
  return tensors;
}

py::object wrap(at::Tensor tensor) {
  PyObject* const object = THPVariable_Wrap(std::move(tensor));
  if (object == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(object);
}

void with_python_errors(c10::function_ref<void()> step) {
  try {
    step();
  } catch (python_error& error) {
    // The exception of a hook is still in the thread's state, and that of a function is in `error`.
    const WithGil gil;
    error.restore();
    throw py::error_already_set();
  }
}

void libtorch_backward(const std::vector<at::Tensor>& roots,
                       const std::vector<at::Tensor>& gradients, bool retain_graph,
                       bool create_graph, const std::vector<at::Tensor>& inputs) {
  with_python_errors(
      [&] { torch::autograd::backward(roots, gradients, retain_graph, create_graph, inputs); });
}

struct TorchFuture::Impl {
  c10::intrusive_ptr<c10::ivalue::Future> future;
};

TorchFuture::TorchFuture(py::handle future) {
  static const auto& type = *new c10::TypePtr(c10::FutureType::create(c10::PyObjectType::get()));
  impl_ = std::make_shared<Impl>(Impl{torch::jit::toIValue(future, type).toFuture()});
}

void TorchFuture::set_value(std::function<py::object()> value) const {
  impl_->future->markCompleted(c10::intrusive_ptr<c10::ivalue::PyObjectHolder>(
      c10::make_intrusive<LazyObject>(std::move(value))));
}

void TorchFuture::set_error(std::exception_ptr error) const {
  impl_->future->setError(std::move(error));
}

void TorchFuture::wait() const {
  impl_->future->wait();
}

}  // namespace tensorcall::python
