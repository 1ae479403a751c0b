// The extension tensorcall._native. python/tensorcall/_native.pyi describes what it holds.

#include "module.h"

#include "values.h"

PYBIND11_MODULE(_native, module) {
  using namespace tensorcall::python;

  py::register_local_exception_translator([](std::exception_ptr error) { raise_in_python(error); });
  module.def("set_main_thread", &set_main_thread);
  module.def("close_interpreter", &close_interpreter);
  module.def("set_hooks",
             [](py::object dumps, py::object loads, py::object pack_exception,
                py::object unpack_exception, py::object run_function, py::object run_method,
                py::object make_producer, py::object encode_as) {
               // The functions are never dropped, since a thread of the library may outlive the
               // interpreter.
               hooks() = {dumps.release(),          loads.release(),
                          pack_exception.release(), unpack_exception.release(),
                          run_function.release(),   run_method.release(),
                          make_producer.release(),  encode_as.release()};
             });
  py::class_<Buffer>(module, "Buffer", py::buffer_protocol()).def_buffer([](Buffer& self) {
    self.bytes = self.bytes.cpu();  // A device map may have sent it elsewhere.
    return py::buffer_info(static_cast<uint8_t*>(self.bytes.mutable_data_ptr()),
                           static_cast<py::ssize_t>(self.bytes.nbytes()));
  });

  bind_futures(module);
  bind_calls(module);
  bind_typed(module);
  bind_coordination(module);
  bind_autograd(module);
  bind_batching(module);
  bind_pipeline(module);
  bind_worker(module);
  bind_tools(module);
}
