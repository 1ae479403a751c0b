#pragma once

#include <memory>

#include <tensorcall/agent/runtime/future_state.h>

#include "gil.h"

namespace tensorcall::python {

/// What a Python future holds: one of the library's, whose value is a Pickle, an Object, a Reader
/// or nothing. All its methods, and its destructor, need the GIL.
class Outcome {
 public:
  /// If there is a `value`, it stands for that of the state.
  explicit Outcome(detail::FuturePtr state, Held value = nullptr);
  Outcome(Outcome&&) noexcept = default;
  Outcome& operator=(Outcome&&) = delete;
  ~Outcome();

  const detail::FuturePtr& state() const;
  /// Returns the same object each time, or throws the error.
  py::object wait() const;

  /// For a Reader, `wait` returns an Input, or what this function makes of that. Several threads
  /// may call the function at once.
  void read_with(py::object read) const;
  /// Has the pool complete this `torch.futures.Future` once the state is done.
  void mirror_to(py::handle torch_future) const;
  /// Says that the future is about to get a callback. If the state is done, then so is the future
  /// when this returns, so that the callback runs at once.
  void expect_callback() const;

 private:
  struct Result;
  struct Mirror;

  std::shared_ptr<Result> result_;
  std::shared_ptr<Mirror> mirror_;
};

/// The writing end of a future. If it is destroyed unused, the future fails. It needs the GIL too.
class Completion {
 public:
  Completion();
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;
  ~Completion();

  const detail::FuturePtr& state() const { return state_; }
  void set_result(py::object value) const;
  void set_pieces(const py::list& pieces) const;
  void set_exception(py::handle exception) const;

 private:
  void complete(detail::Value value) const;

  detail::FuturePtr state_;
};

}  // namespace tensorcall::python
