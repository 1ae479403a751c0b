#pragma once

// Python's values and exceptions as the library carries them.

#include <exception>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include <tensorcall/rref/rref.h>

#include "gil.h"

namespace tensorcall::python {

/// The package's Python functions that the extension calls. They are set before a worker starts.
struct Hooks {
  py::handle dumps;
  py::handle loads;
  py::handle pack_exception;
  py::handle unpack_exception;
  py::handle run_function;
  py::handle run_method;
  py::handle make_producer;
  py::handle encode_as;
};
Hooks& hooks();

/// A value that stays where it is, behind a reference or in a promise. Sending it pickles it.
struct Object {
  /// This needs the GIL.
  explicit Object(py::object value);

  /// This lies inside the object, and is null unless that is a tensor.
  at::Tensor* tensor;
  Held held;
};

/// The memory of a NumPy array, or of anything else that pickles out of band.
struct Buffer {
  at::Tensor bytes;
};

/// A pickled value, and what travels beside its bytes. No Python object is part of it.
struct Pickle {
  std::string bytes;
  std::vector<std::variant<at::Tensor, RRef<Object>, Buffer>> parts;
};

/// What a Python RRef or Queue holds. Its value may be one of C++ too. Only a thread with the GIL
/// may destroy it.
class Reference {
 public:
  explicit Reference(RRef<Object> ref) : ref_(std::move(ref)) {}
  Reference(Reference&&) noexcept = default;
  Reference& operator=(Reference&&) = delete;
  ~Reference();

  const RRef<Object>& ref() const { return ref_; }
  detail::RefTarget target(std::optional<double> seconds) const;

 private:
  RRef<Object> ref_;
};

/// An exception that Python code has raised, with its traceback.
class PythonError : public std::runtime_error {
 public:
  PythonError(const std::string& summary, std::string pickled)
      : std::runtime_error(summary), pickled_(std::move(pickled)) {}

  const std::string& pickled() const { return pickled_; }

 private:
  std::string pickled_;
};

// All that follows needs the GIL.

/// Returns the tensor as it is given to the library.
at::Tensor to_send(py::handle tensor);
py::object as_received(at::Tensor tensor);

/// Takes what the `dumps` hook has returned.
Pickle pickle_from(const py::tuple& pickled);
Pickle dumps(py::handle value);
/// Returns the two arguments of the `loads` hook.
std::pair<py::bytes, py::list> to_python(Pickle pickle);
py::object loads(Pickle pickle);

PythonError pack(py::handle exception);
PythonError pack(const py::error_already_set& raised);
/// Runs Python code on one of the library's threads, and takes the GIL for it.
template <class F>
auto in_python(F work) {
  keep_thread_state();
  const WithGil gil;
  try {
    return work();
  } catch (const py::error_already_set& raised) {
    throw pack(raised);
  }
}
/// Sets Python's exception from one of the library's or libtorch's. Any other is thrown again.
void raise_in_python(const std::exception_ptr& error);

}  // namespace tensorcall::python

namespace tensorcall {

template <>
struct Codec<python::Pickle> {
  static constexpr std::string_view name = "pickle";
  static void encode(Writer& out, const python::Pickle& pickle);
  static python::Pickle decode(Reader& in);
};

/// An object arrives as a Pickle, so the two have one name.
template <>
struct Codec<python::Object> {
  static constexpr std::string_view name = Codec<python::Pickle>::name;
  static const detail::ForeignType kForeign;
  static void encode(Writer& out, const python::Object& object);
  static python::Object decode(Reader& in);
};

template <>
struct Codec<python::PythonError> {
  static constexpr std::string_view name = "pickled_exception";
  static void encode(Writer& out, const python::PythonError& error);
  static python::PythonError decode(Reader& in);
};

}  // namespace tensorcall
