#include "gil.h"

#include <array>
#include <atomic>
#include <cxxabi.h>
#include <optional>
#include <unistd.h>

#include <c10/util/FunctionRef.h>

namespace tensorcall::python {
namespace {

std::atomic<unsigned long> main_thread = 0;
/// This is the thread that closes the interpreter, or 0 while that is open.
std::atomic<unsigned long> closing_thread = 0;
/// Only the main thread uses this, with the GIL.
py::error_already_set* interruption = nullptr;
thread_local bool has_kept_state = false;

bool is_main_thread() {
  return PyThread_get_thread_ident() == main_thread.load(std::memory_order_relaxed);
}

bool may_enter_python() {
  const unsigned long closer = closing_thread.load(std::memory_order_acquire);
  return closer == 0 || (closer == PyThread_get_thread_ident() && Py_IsInitialized() != 0);
}

[[noreturn]] void sleep_until_exit() {
  while (true) {
    ::pause();
  }
}

/// Before 3.14, Python may end a thread that asks for the GIL during finalization by unwinding its
/// stack. That would abort the process at the first destructor or `catch (...)` of the library.
void enter_python(c10::function_ref<void()> work) {
  try {
    work();
  } catch (const abi::__forced_unwind&) {
    sleep_until_exit();
  }
}

void run_signal_handlers() {
  const WithGil gil;
  if (PyErr_CheckSignals() != 0) {
    note_interruption(py::error_already_set());
    throw CancelledError("a signal has interrupted the wait");
  }
}

class KeptThreadState {
 public:
  KeptThreadState() {
    gil_.emplace();
    state_ = PyEval_SaveThread();
    has_kept_state = true;
  }
  KeptThreadState(const KeptThreadState&) = delete;
  KeptThreadState& operator=(const KeptThreadState&) = delete;

  ~KeptThreadState() {
    if (may_enter_python()) {
      enter_python([this] { PyEval_RestoreThread(state_); });
    } else {
      std::construct_at(&gil_);  // The interpreter frees the state itself.
    }
  }

 private:
  std::optional<WithGil> gil_;
  PyThreadState* state_;
};

}  // namespace

WithGil::WithGil() {
  if (!may_enter_python()) {
    sleep_until_exit();
  }
  enter_python([this] { state_ = PyGILState_Ensure(); });
}

WithGil::~WithGil() {
  enter_python([this] { PyGILState_Release(state_); });
}

WithoutGil::WithoutGil()
    : outer_check_(
          detail::exchange_interruption_check(is_main_thread() ? &run_signal_handlers : nullptr)),
      state_(PyEval_SaveThread()) {}

WithoutGil::~WithoutGil() {
  enter_python([this] { PyEval_RestoreThread(state_); });
  detail::exchange_interruption_check(outer_check_);
}

void note_interruption(const py::error_already_set& raised) {
  if (is_main_thread()) {
    delete std::exchange(interruption, new py::error_already_set(raised));
  }
}

void raise_any_interruption() {
  if (interruption != nullptr && is_main_thread()) {
    const std::unique_ptr<py::error_already_set> raised(std::exchange(interruption, nullptr));
    throw py::error_already_set(*raised);
  }
}

Held hold(py::object object) {
  return {object.release().ptr(), [](PyObject* last) {
            if (may_enter_python()) {
              const WithGil gil;
              enter_python([last] { Py_DECREF(last); });
            }
          }};
}

py::object call(py::handle function, std::initializer_list<py::handle> arguments) {
  std::array<PyObject*, 4> pointers{};
  size_t count = 0;
  for (const py::handle argument : arguments) {
    pointers.at(count++) = argument.ptr();
  }
  PyObject* result = nullptr;
  enter_python(
      [&] { result = PyObject_Vectorcall(function.ptr(), pointers.data(), count, nullptr); });
  if (result == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

void keep_thread_state() {
  if (!has_kept_state && may_enter_python() && PyGILState_GetThisThreadState() == nullptr) {
    thread_local const KeptThreadState state;
  }
}

bool is_library_thread() {
  return has_kept_state;
}

void set_main_thread(unsigned long id) {
  main_thread = id;
}

void close_interpreter() {
  closing_thread = PyThread_get_thread_ident();
}

}  // namespace tensorcall::python
