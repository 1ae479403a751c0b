#pragma once

#include <coroutine>
#include <exception>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include <tensorcall/agent/runtime/future_state.h>

namespace tensorcall {

template <class T>
class Future;

namespace detail {

template <class T>
struct Awaited {
  using type = T;
};
template <class T>
struct Awaited<Future<T>> {
  using type = T;
};

/// What the caller of something that returns an `R` gets in the end.
template <class R>
using Eventual = typename Awaited<std::remove_cvref_t<R>>::type;

template <class R>
inline constexpr bool kIsFuture = !std::is_same_v<Eventual<R>, std::remove_cvref_t<R>>;

/// Calls `function` and boxes what it returns.
template <class F>
Value capture_result(F&& function) {
  using R = std::invoke_result_t<F>;
  if constexpr (std::is_void_v<R>) {
    std::forward<F>(function)();
    return {};
  } else {
    return make_value<std::remove_cvref_t<R>>(std::forward<F>(function)());
  }
}

template <class T>
class Coroutine;

}  // namespace detail

/// A value or an error that will be there later. Copies share it, and any thread may use them.
/// Dropping a future does not cancel its work. A function that returns one may be a coroutine.
template <class T>
class Future {
 public:
  using value_type = T;
  using promise_type = detail::Coroutine<T>;

  /// An empty future, which can only be assigned to.
  Future() = default;
  explicit Future(detail::FuturePtr state) : state_(std::move(state)) {}

  bool valid() const { return state_ != nullptr; }

  /// Returns whether the future has its value or its error.
  bool done() const { return state()->done(); }

  /// Waits, then returns a copy of the value or throws the error. Can be repeated. A value that
  /// cannot be copied comes as a const reference.
  decltype(auto) get() const {
    [[maybe_unused]] const detail::Value& value = state()->value();
    if constexpr (detail::is_copyable<T>()) {
      return T(value.as<const T>());
    } else if constexpr (!std::is_void_v<T>) {
      return value.as<const T>();
    }
  }

  /// Waits at most this long, and returns `done()`. Zero does not wait.
  bool wait_for(Duration time) const {
    return time > Duration::zero() ? state()->wait_until(detail::deadline_after(time)) : done();
  }

  /// Fails the future of a call with a CancelledError, and tells the callee: a handler that is
  /// still queued never starts, and a running one can ask `this_call::cancelled()`. Returns false,
  /// and does nothing, if it is done already or is not itself a call's, like that of `then`.
  bool cancel() const { return state()->cancel(); }

  /// Calls `continuation(done_future)` once, on success or failure, and returns a future of what it
  /// returns or throws. If it returns a future, that one's outcome is passed on. It runs on a pool
  /// thread; with no agent in play, on the thread that completes this future. One that a method
  /// attaches takes a turn at the method's object.
  template <class F>
  auto then(F continuation) const {
    using R = std::invoke_result_t<F&, Future>;
    auto next = std::make_shared<detail::FutureState>(state()->agent());
    next->note_turn();
    auto step = [self = *this, next, continuation = std::move(continuation)]() mutable {
      try {
        if constexpr (detail::kIsFuture<R>) {
          detail::forward(continuation(std::move(self)).state(), next);
        } else {
          next->set_value(detail::capture_result([&] { return continuation(std::move(self)); }));
        }
      } catch (...) {
        next->set_error(std::current_exception());
      }
    };
    state_->continue_with({std::move(step), next});
    return Future<detail::Eventual<R>>(std::move(next));
  }

  // `co_await` holds no thread while it waits, and resumes in the same call scope and with the
  // same thread state of libtorch's.

  bool await_ready() const { return done(); }

  template <class P>
  void await_suspend(std::coroutine_handle<P> coroutine) const {
    detail::Continuation rest{.task = [coroutine] { coroutine.resume(); },
                              .state = detail::ThreadState(detail::ThreadState::Streams::Included)};
    if constexpr (requires { coroutine.promise().leave_callers_thread(); }) {
      rest.outcome = coroutine.promise().future();
      coroutine.promise().leave_callers_thread();
    }
    // The coroutine, and this future in it, may be gone before the call returns.
    detail::FuturePtr(state_)->continue_with(std::move(rest));
  }

  decltype(auto) await_resume() const { return get(); }

  /// This is for the library's own use.
  const detail::FuturePtr& state() const {
    if (!state_) {
      detail::throw_empty_handle("Future");
    }
    state_->fork_guard().check("Future");
    return state_;
  }

 private:
  detail::FuturePtr state_;
};

/// Makes a future by hand. Copies share it. If the last is destroyed before it is completed, the
/// future fails with a CancelledError. Completing it twice is a UsageError.
template <class T>
class Promise {
 public:
  Future<T> get_future() const { return Future<T>(state().hand_out_future()); }

  /// Whether nobody waits for the value any more: each call whose handler took the future has timed
  /// out, been cancelled or lost its caller, or no copy of the future is left. False until
  /// `get_future` has been called, and once the promise is completed.
  bool cancelled() const { return state().is_abandoned(); }

  // Each returns false if the promise was `cancelled()`, so that its outcome reaches nobody.
  bool set_value() const
    requires std::is_void_v<T>
  {
    return state().set_value({});
  }

  template <std::convertible_to<T> U = T>
  bool set_value(U&& value) const {
    return state().set_value(detail::make_value<T>(std::forward<U>(value)));
  }

  bool set_exception(std::exception_ptr error) const { return state().set_error(std::move(error)); }

 private:
  detail::PromiseState& state() const {
    if (!state_) {
      detail::throw_empty_handle("Promise");
    }
    return *state_;
  }

  std::shared_ptr<detail::PromiseState> state_ = std::make_shared<detail::PromiseState>();
};

namespace detail {

template <class T>
std::vector<FuturePtr> states_of(const std::vector<Future<T>>& futures) {
  std::vector<FuturePtr> states;
  states.reserve(futures.size());
  for (const Future<T>& future : futures) {
    states.push_back(future.state());
  }
  return states;
}

}  // namespace detail

/// Waits until one of the futures has its value or its error, and returns the lowest such index.
template <class T>
size_t wait_any(const std::vector<Future<T>>& futures) {
  return detail::first_done(detail::states_of(futures), detail::kNoDeadline).value_or(0);
}

/// Waits at most this long, and returns nothing if no future is done by then. Zero does not wait.
template <class T>
std::optional<size_t> wait_any(const std::vector<Future<T>>& futures, Duration time) {
  return detail::first_done(detail::states_of(futures), time > Duration::zero()
                                                            ? detail::deadline_after(time)
                                                            : detail::Clock::now());
}

/// The values in the order of their futures. The first to fail is thrown without waiting for the
/// rest.
template <class T>
auto wait_all(const std::vector<Future<T>>& futures) {
  detail::when_all(detail::states_of(futures))->value();
  if constexpr (!std::is_void_v<T>) {
    std::vector<T> values;
    values.reserve(futures.size());
    for (const Future<T>& future : futures) {
      values.push_back(future.get());
    }
    return values;
  }
}

namespace detail {

/// What does not depend on the result in the promise type of a coroutine that returns a Future.
class CoroutineBase {
 public:
  CoroutineBase() = default;
  CoroutineBase(const CoroutineBase&) = delete;
  CoroutineBase& operator=(const CoroutineBase&) = delete;

  // The future completes only here, after the coroutine's locals are gone: completing it can free
  // what they refer to.
  ~CoroutineBase() {
    if (future()->fork_guard().inherited()) {
      return;
    }
    if (error_) {
      promise_.future()->set_error(error_);
    } else if (result_) {
      promise_.future()->set_value(std::move(*result_));
    }
  }

  static std::suspend_never initial_suspend() noexcept { return {}; }
  static std::suspend_never final_suspend() noexcept { return {}; }
  void unhandled_exception() { error_ = std::current_exception(); }

  /// Undoes what the coroutine did to the scope and the state of the thread that started it.
  void leave_callers_thread() {
    if (callers_scope_) {
      exchange_scope(std::move(*callers_scope_));
      callers_scope_.reset();
      callers_state_.install();
    }
  }
  const FuturePtr& future() const { return promise_.future(); }

 protected:
  void set_result(Value result) { result_ = std::move(result); }

 private:
  PromiseState promise_;
  std::optional<CallScope> callers_scope_ = current_scope();
  ThreadState callers_state_{ThreadState::Streams::Included};
  std::optional<Value> result_;
  std::exception_ptr error_;
};

template <class T>
class Coroutine : public CoroutineBase {
 public:
  Future<T> get_return_object() const { return Future<T>(future()); }
  void return_value(T value) { set_result(make_value<T>(std::move(value))); }
};

template <>
class Coroutine<void> : public CoroutineBase {
 public:
  Future<void> get_return_object() const { return Future<void>(future()); }
  void return_void() { set_result({}); }
};

}  // namespace detail
}  // namespace tensorcall
