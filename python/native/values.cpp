#include "values.h"

#include <ATen/ops/from_blob.h>

#include <tensorcall/coordination/queue.h>

#include "module.h"
#include "torch_bridge.h"
#include "typed.h"

namespace tensorcall {
namespace python {
namespace {

/// A message copies memory that its tensor does not own, so the view ends on the sending thread.
Buffer buffer_over(py::handle view) {
  const Py_buffer* const memory = PyMemoryView_GET_BUFFER(view.ptr());
  const auto keep = [held = hold(py::reinterpret_borrow<py::object>(view))](void*) {};
  return {at::from_blob(memory->buf, {memory->len}, keep, at::kByte)};
}

py::object text_of(const std::string& text) {
  return py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

void raise_exception(const py::object& exception) {
  PyErr_SetObject(py::type::handle_of(exception).ptr(), exception.ptr());
}

void raise_as(const char* type, const Error& error, const std::string& prefix = {}) {
  const py::object exception =
      py::module_::import("tensorcall._errors").attr(type)(text_of(prefix + error.what()));
  exception.attr("worker") = text_of(error.worker());
  if (may_have_been_stored(error)) {
    exception.attr("may_have_been_stored") = true;
  }
  raise_exception(exception);
}

}  // namespace

Hooks& hooks() {
  static Hooks functions;
  return functions;
}

Object::Object(py::object value)
    : tensor(is_tensor(value) ? const_cast<at::Tensor*>(&tensor_of(value)) : nullptr),
      held(hold(std::move(value))) {}

// Copying or dropping a tensor that Python has seen takes the GIL, and one over the same memory
// does not. But only the tensor itself has its place in the graph.
at::Tensor to_send(py::handle tensor) {
  const at::Tensor& given = tensor_of(tensor);
  return given.requires_grad() ? given : given.tensor_data();
}

// The library makes a computed tensor that arrives outside a context look computed. Programs
// written for torch expect a leaf.
py::object as_received(at::Tensor tensor) {
  if (tensor.retains_grad()) {
    tensor = tensor.detach().requires_grad_();
  }
  return wrap(std::move(tensor));
}

Reference::~Reference() {
  if (ref_.valid()) {
    const WithoutGil released;
    ref_ = {};
  }
}

detail::RefTarget Reference::target(std::optional<double> seconds) const {
  return {ref_.target().handle, timeout_of(seconds, running_agent())};
}

Pickle pickle_from(const py::tuple& pickled) {
  Pickle pickle{py::bytes(pickled[0]), {}};
  for (const py::handle part : py::list(pickled[1])) {
    if (is_tensor(part)) {
      pickle.parts.emplace_back(to_send(part));
    } else if (PyMemoryView_Check(part.ptr())) {
      pickle.parts.emplace_back(buffer_over(part));
    } else {
      pickle.parts.emplace_back(part.cast<const Reference&>().ref());
    }
  }
  return pickle;
}

Pickle dumps(py::handle value) {
  return pickle_from(call(hooks().dumps, {value}));
}

std::pair<py::bytes, py::list> to_python(Pickle pickle) {
  py::list parts;
  for (auto& part : pickle.parts) {
    if (auto* tensor = std::get_if<at::Tensor>(&part)) {
      parts.append(as_received(std::move(*tensor)));
    } else if (auto* ref = std::get_if<RRef<Object>>(&part)) {
      parts.append(Reference(std::move(*ref)));
    } else {
      parts.append(py::memoryview(py::cast(std::get<Buffer>(std::move(part)))));
    }
  }
  return {py::bytes(pickle.bytes), std::move(parts)};
}

py::object loads(Pickle pickle) {
  const auto [bytes, parts] = to_python(std::move(pickle));
  return call(hooks().loads, {bytes, parts});
}

PythonError pack(py::handle exception) {
  const py::tuple packed = call(hooks().pack_exception, {exception});
  return {py::bytes(packed[0]), py::bytes(packed[1])};
}

PythonError pack(const py::error_already_set& raised) {
  if (raised.trace()) {
    PyException_SetTraceback(raised.value().ptr(), raised.trace().ptr());  // 3.12 does it itself.
  }
  return pack(raised.value());
}

void raise_in_python(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const PythonError& thrown) {
    raise_exception(call(hooks().unpack_exception, {py::bytes(thrown.pickled())}));
  } catch (const TimeoutError& thrown) {
    // Programs written for torch know a timeout by these first words.
    raise_as("TimeoutError", thrown, "RPC ran for more than its timeout: ");
  } catch (const RemoteError& thrown) {
    raise_as("RemoteError", thrown);
  } catch (const PeerLostError& thrown) {
    raise_as("PeerLostError", thrown);
  } catch (const CancelledError& thrown) {
    raise_as("CancelledError", thrown);
  } catch (const OverloadedError& thrown) {
    raise_as("OverloadedError", thrown);
  } catch (const ProtocolError& thrown) {
    raise_as("ProtocolError", thrown);
  } catch (const QueueClosedError& thrown) {
    raise_as("QueueClosedError", thrown);
  } catch (const UsageError& thrown) {
    raise_as("UsageError", thrown);
  } catch (const Error& thrown) {
    raise_as("Error", thrown);
  } catch (const c10::Error& thrown) {
    PyErr_SetObject(PyExc_RuntimeError, text_of(thrown.what_without_backtrace()).ptr());
  }
}

}  // namespace python

void Codec<python::Pickle>::encode(Writer& out, const python::Pickle& pickle) {
  out.write(pickle.bytes);
  out.write(pickle.parts);
}

python::Pickle Codec<python::Pickle>::decode(Reader& in) {
  python::Pickle pickle{in.read<std::string>(), in.read<decltype(python::Pickle::parts)>()};
  for (const auto& part : pickle.parts) {
    const auto* tensor = std::get_if<at::Tensor>(&part);
    const auto* buffer = std::get_if<python::Buffer>(&part);
    if (buffer != nullptr ? !buffer->bytes.defined() || buffer->bytes.layout() != at::kStrided
                          : tensor != nullptr && !tensor->defined()) {
      Reader::fail("a part of a pickle has no data");
    }
  }
  return pickle;
}

const detail::ForeignType Codec<python::Object>::kForeign{
    [](const void* object, const std::string& wire_name) {
      return python::in_python([&] {
        const pybind11::handle value = static_cast<const python::Object*>(object)->held.get();
        return detail::make_value<python::Pieces>(python::pieces_from(
            python::call(python::hooks().encode_as, {value, pybind11::str(wire_name)})));
      });
    },
    [](void* object) { return static_cast<python::Object*>(object)->tensor; }};

void Codec<python::Object>::encode(Writer& out, const python::Object& object) {
  if (out.collector() != nullptr) {
    // The library then waits for all devices, which costs far less than pickling a whole model.
    throw UsageError("a Python object is not searched for its tensors");
  }
  python::keep_thread_state();
  out.write([&] {
    const python::WithGil gil;
    try {
      return python::dumps(object.held.get());
    } catch (const pybind11::error_already_set& raised) {
      throw UsageError(python::pack(raised).what());
    }
  }());
}

python::Object Codec<python::Object>::decode(Reader& /*in*/) {
  Reader::fail("a Python object can only be read as a pickle");
}

void Codec<python::PythonError>::encode(Writer& out, const python::PythonError& error) {
  out.write(std::string(error.what()));
  out.write(error.pickled());
}

python::PythonError Codec<python::PythonError>::decode(Reader& in) {
  const auto summary = in.read<std::string>();
  return {summary, in.read<std::string>()};
}

}  // namespace tensorcall
