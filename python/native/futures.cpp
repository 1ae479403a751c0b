#include "futures.h"

#include <atomic>
#include <optional>
#include <pybind11/stl.h>

#include <c10/util/ScopeExit.h>

#include "module.h"
#include "torch_bridge.h"
#include "typed.h"
#include "values.h"

namespace tensorcall::python {
namespace {

/// Carries an error through torch's C++ code, whose bindings then raise it as it is meant to be.
class Raised final : public py::builtin_exception {
 public:
  explicit Raised(const std::exception_ptr& error)
      : py::builtin_exception(detail::Failure::thrown(error).message), error_(error) {}

  void set_error() const override {
    try {
      raise_in_python(error_);
    } catch (const std::exception& other) {
      PyErr_SetString(PyExc_RuntimeError, other.what());
    }
  }

 private:
  std::exception_ptr error_;
};

/// All that follows a piece of work from thread to thread: its agent, context and cancellation, and
/// libtorch's modes. One thread at a time may use it.
class Scope {
 public:
  /// Calls `function(argument)` in this scope, which keeps what the function changes in it.
  py::object run(py::handle function, py::handle argument) {
    const detail::ThreadState outer_state(detail::ThreadState::Streams::Included);
    state_.install();
    detail::CallScope outer = detail::exchange_scope(std::move(scope_));
    const auto leave = c10::make_scope_exit([&] {
      scope_ = detail::exchange_scope(std::move(outer));
      state_ = detail::ThreadState(detail::ThreadState::Streams::Included);
      outer_state.install();
    });
    return call(function, {argument});
  }

 private:
  detail::CallScope scope_ = detail::current_scope();
  detail::ThreadState state_{detail::ThreadState::Streams::Included};
};

std::vector<detail::FuturePtr> states_of(const py::list& outcomes) {
  std::vector<detail::FuturePtr> states;
  states.reserve(outcomes.size());
  for (const py::handle outcome : outcomes) {
    states.push_back(outcome.cast<const Outcome&>().state());
  }
  return states;
}

Outcome collect(const py::list& outcomes, py::object value) {
  const std::vector<detail::FuturePtr> states = states_of(outcomes);
  return Outcome(without_gil([&] { return detail::when_all(states); }), hold(std::move(value)));
}

std::optional<size_t> first_done(const py::list& outcomes, std::optional<double> seconds) {
  const std::vector<detail::FuturePtr> states = states_of(outcomes);
  const detail::Deadline deadline = seconds == 0
                                        ? detail::Clock::now()
                                        : detail::deadline_after(duration_of(seconds.value_or(0)));
  return without_gil([&] { return detail::first_done(states, deadline); });
}

}  // namespace

struct Outcome::Result {
  py::object get() {
    state->fork_guard().check("Future");
    const detail::Value* const value = without_gil([this] { return &state->value(); });
    if (!unpickled) {
      Held made = to_object(*value);
      // Unpickling lets other threads run, and the first of them to finish decides.
      unpickled = unpickled ? unpickled : std::move(made);
    }
    return object_of(unpickled);
  }

  Held to_object(const detail::Value& value) const {
    if (value.type->id == typeid(Object)) {
      return value.as<Object>().held;
    }
    if (value.type->id == typeid(Pickle)) {
      return hold(loads(value.as<Pickle>()));
    }
    py::object input = value.object ? py::cast(Input(value)) : py::none();
    return hold(read ? call(read.get(), {input}) : std::move(input));
  }

  const detail::FuturePtr state;
  // The GIL guards these.
  Held unpickled;
  Held read = nullptr;
};

/// Any thread may call `complete`, without the GIL.
struct Outcome::Mirror {
  void complete(const std::shared_ptr<Result>& result) {
    if (is_taken.exchange(true)) {
      return;
    }
    if (const std::exception_ptr error = result->state->error()) {
      future->set_error(std::make_exception_ptr(Raised(error)));
    } else {
      future->set_value([result] { return result->get(); });
    }
  }

  std::optional<TorchFuture> future;
  std::atomic<bool> is_taken = false;
  std::atomic<bool> has_callbacks = false;
};

Outcome::Outcome(detail::FuturePtr state, Held value)
    : result_(new Result{std::move(state), std::move(value)}),
      mirror_(std::make_shared<Mirror>()) {}

Outcome::~Outcome() {
  if (result_) {
    const WithoutGil released;
    result_.reset();
    mirror_.reset();
  }
}

const detail::FuturePtr& Outcome::state() const {
  result_->state->fork_guard().check("Future");
  return result_->state;
}

py::object Outcome::wait() const {
  return result_->get();
}

void Outcome::read_with(py::object read) const {
  result_->read = hold(std::move(read));
}

void Outcome::mirror_to(py::handle torch_future) const {
  mirror_->future.emplace(torch_future);
  // The GIL can stay, since no tensor is copied or dropped under the lock of a state or of the
  // pool.
  state()->on_done([result = result_, mirror = mirror_]() mutable {
    const std::shared_ptr<detail::Runtime> agent = result->state->agent();
    // The task takes both, so that no Python object dies on a thread that receives.
    auto complete = [result = std::move(result), mirror = std::move(mirror)] {
      // This takes the GIL, which `torch.jit.wait` holds while it waits.
      if (mirror->has_callbacks) {
        keep_thread_state();
      }
      mirror->complete(result);
    };
    agent ? detail::run_on_pool(*agent, std::move(complete)) : complete();
  });
}

void Outcome::expect_callback() const {
  mirror_->has_callbacks = true;
  if (state()->done() && mirror_->future) {
    without_gil([this] {
      mirror_->complete(result_);
      mirror_->future->wait();  // The pool may have taken it, and not yet marked it.
    });
  }
}

Completion::Completion() : state_(std::make_shared<detail::FutureState>(agent_if_any())) {}

Completion::~Completion() {
  const WithoutGil released;
  if (!state_->done() && !state_->fork_guard().inherited()) {
    state_->set_error(std::make_exception_ptr(
        CancelledError("the future that was to give the result was dropped before it had one")));
  }
  state_.reset();
}

void Completion::set_result(py::object value) const {
  complete(detail::make_value<Object>(std::move(value)));
}

void Completion::set_pieces(const py::list& pieces) const {
  complete(detail::make_value<Pieces>(pieces_from(pieces)));
}

void Completion::complete(detail::Value value) const {
  state_->fork_guard().check("Future");
  without_gil([&] { state_->set_value(std::move(value)); });
}

void Completion::set_exception(py::handle exception) const {
  state_->fork_guard().check("Future");
  const std::exception_ptr error = std::make_exception_ptr(pack(exception));
  without_gil([&] { state_->set_error(error); });
}

void bind_futures(py::module_& module) {
  py::class_<Outcome>(module, "Outcome")
      .def("done", [](const Outcome& self) { return self.state()->done(); })
      .def("wait", &Outcome::wait)
      .def("cancel",
           [](const Outcome& self) { return without_gil([&] { return self.state()->cancel(); }); })
      .def("read_with", &Outcome::read_with)
      .def("mirror_to", &Outcome::mirror_to)
      .def("expect_callback", &Outcome::expect_callback);
  module.def("collect", &collect);
  module.def("first_done", &first_done);

  py::class_<Completion>(module, "Completion")
      .def(py::init())
      .def("outcome", [](const Completion& self) { return Outcome(self.state()); })
      .def("set_result", &Completion::set_result)
      .def("set_pieces", &Completion::set_pieces)
      .def("set_exception", &Completion::set_exception);

  py::class_<Scope>(module, "Scope").def(py::init()).def("run", &Scope::run);
}

}  // namespace tensorcall::python
