#pragma once

// The extension's one rule about the GIL: a thread that holds it never takes a lock of the library.
// Copying or dropping a tensor that Python has seen takes the GIL, and the library does both under
// its locks. So every call into the library, and every destructor that may make one, lets go first.

#include <memory>
#include <pybind11/pybind11.h>
#include <utility>

#include <tensorcall/agent/runtime/interruption.h>
#include <tensorcall/base/error.h>

namespace tensorcall::python {

namespace py = pybind11;

/// Holds the GIL, on any thread. Once the interpreter is closing, only the thread that closes it
/// gets any further.
class WithGil {
 public:
  WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil();

 private:
  PyGILState_STATE state_;
};

/// Lets go of the GIL. On the main thread, the library's waits meanwhile run Python's signal
/// handlers, and end with a CancelledError if one raises.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  detail::InterruptionCheck outer_check_;
  PyThreadState* state_;
};

/// Keeps an exception of the main thread for `without_gil`, which raises it in place of the
/// library's next error.
void note_interruption(const py::error_already_set& raised);
/// Raises what was noted, if this is the main thread.
void raise_any_interruption();

/// Calls `work` without the GIL. If a signal handler ends its wait, that exception is raised.
template <class F>
decltype(auto) without_gil(F&& work) {
  try {
    const WithoutGil released;
    return std::forward<F>(work)();
  } catch (const Error&) {
    raise_any_interruption();
    throw;
  }
}

/// A Python object that any thread may copy or drop, with or without the GIL.
using Held = std::shared_ptr<PyObject>;
Held hold(py::object object);
inline py::object object_of(const Held& held) {
  return py::reinterpret_borrow<py::object>(held.get());
}

/// Calls a Python function from a thread that Python may not know. The caller holds the GIL.
py::object call(py::handle function, std::initializer_list<py::handle> arguments);

/// Gives one of the library's threads a Python thread state for the rest of its life. Otherwise
/// each task would pay for a new one, and lose its `threading.local`s and any pending exception.
void keep_thread_state();
/// Returns whether `keep_thread_state` has given this thread its state.
bool is_library_thread();

/// Names the thread that gets Python's signals.
void set_main_thread(unsigned long id);
/// From now on no other thread enters Python, and what they drop is left to the system.
void close_interpreter();

}  // namespace tensorcall::python
