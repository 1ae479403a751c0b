#pragma once

#include <coroutine>
#include <iterator>
#include <optional>
#include <utility>

#include <tensorcall/base/error.h>
#include <tensorcall/coordination/generator.h>
#include <tensorcall/rref/handle.h>

namespace tensorcall {
namespace detail {

/// In a handler: starts to produce the stream for the caller, and returns the value through which
/// the caller reads it. The `arguments` are kept for as long as the stream.
Value serve_stream(StreamHandle stream, std::shared_ptr<void> arguments);
/// Starts to read the stream that `function` serves behind that reference. `decode` reads an
/// optional value.
StreamHandle open_stream(RefTarget producer, const FunctionInfo& function, Decoder decode);

/// The generator whose code is a C++ coroutine.
class CoroutineGenerator final : public Generator {
 public:
  explicit CoroutineGenerator(std::coroutine_handle<> code) : code_(code) {}

 private:
  void resume() override { code_.resume(); }
  void destroy() override { code_.destroy(); }

  std::coroutine_handle<> code_;
};

template <class T>
class StreamCoroutine;

}  // namespace detail

/// Values that come one after the other. A function that returns one is a coroutine, which gives
/// them with `co_yield` and may `co_await` futures. `rpc_stream` calls it on another worker.
///
/// It has one reader. Dropping it cancels the coroutine, and runs the destructors of its locals.
template <class T>
class Stream {
 public:
  using value_type = T;
  using promise_type = detail::StreamCoroutine<T>;

  class iterator {  // NOLINT(readability-identifier-naming)
   public:
    using value_type = T;
    using difference_type = std::ptrdiff_t;

    T& operator*() const { return *value_; }  // NOLINT(bugprone-unchecked-optional-access)
    iterator& operator++() {
      const detail::FuturePtr next = source_->next(nullptr);
      detail::wait_as_part_of_call(next);
      value_.reset();
      if (auto& value = next->value().as<std::optional<T>>()) {
        value_.emplace(std::move(*value));
      }
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !value_; }

   private:
    friend class Stream;
    explicit iterator(detail::StreamSource& source) : source_(&source) { ++*this; }

    detail::StreamSource* source_;
    mutable std::optional<T> value_;
  };

  /// An empty stream, which can only be assigned to.
  Stream() = default;
  explicit Stream(detail::StreamHandle handle) : handle_(std::move(handle)) {}

  bool valid() const { return handle_.valid(); }

  /// Returns a future of the next value, which is empty at the end. An error comes after the values
  /// before it, and ends the stream. Ask again only once the future is done.
  Future<std::optional<T>> next() {
    return Future<std::optional<T>>(handle_.source().next(nullptr));
  }

  /// A loop waits for each value that has not been read yet, and throws the stream's error.
  iterator begin() { return iterator(handle_.source()); }
  static std::default_sentinel_t end() { return {}; }

  // These two are for the library's own use.

  detail::Value serve(std::shared_ptr<void> arguments) && {
    static_assert(detail::check_sendable<T>(), "tensorcall: a stream's values need an rpc::Codec");
    return detail::serve_stream(std::move(handle_), std::move(arguments));
  }
  static Stream open(detail::RefTarget producer, const detail::FunctionInfo& function) {
    return Stream(detail::open_stream(std::move(producer), function,
                                      &detail::decode_value<std::optional<T>>));
  }

 private:
  detail::StreamHandle handle_;
};

/// A stream cannot be sent. This only names it in signatures.
template <class T>
struct Codec<Stream<T>> {
  using Carried = T;
  static constexpr std::string_view name = "stream";
};

namespace detail {

template <class T>
class StreamCoroutine {
 public:
  Stream<T> get_return_object() {
    auto generator = std::make_shared<CoroutineGenerator>(
        std::coroutine_handle<StreamCoroutine>::from_promise(*this));
    generator_ = generator.get();
    return Stream<T>(StreamHandle(std::move(generator)));
  }

  static std::suspend_always initial_suspend() noexcept { return {}; }
  auto final_suspend() noexcept { return End{{}, *this}; }
  static void return_void() {}
  void unhandled_exception() { error_ = std::current_exception(); }

  auto yield_value(T value) {
    return Yield{{}, *generator_, make_value<std::optional<T>>(std::in_place, std::move(value))};
  }

  template <class Awaitable>
  decltype(auto) await_transform(Awaitable&& awaited) const {
    if constexpr (kIsFuture<Awaitable>) {
      return Wait<std::remove_cvref_t<Awaitable>>{*generator_, awaited,
                                                  !std::is_reference_v<Awaitable>};
    } else {
      return std::forward<Awaitable>(awaited);
    }
  }

 private:
  struct Yield : std::suspend_always {
    bool await_ready() { return generator.offer(value); }
    void await_suspend(std::coroutine_handle<> /*code*/) { generator.yield(std::move(value)); }

    Generator& generator;
    Value value;
  };

  struct End : std::suspend_always {
    void await_suspend(std::coroutine_handle<> /*code*/) const noexcept {
      promise.generator_->finish(make_value<std::optional<T>>(), promise.error_);
    }

    StreamCoroutine& promise;
  };

  template <class F>
  struct Wait {
    bool await_ready() const { return future.done(); }
    void await_suspend(std::coroutine_handle<> /*code*/) const {
      generator.await(FuturePtr(future.state()), is_temporary);
    }
    decltype(auto) await_resume() const {
      if (!future.done()) {
        throw CancelledError("the stream was dropped");
      }
      return future.get();
    }

    Generator& generator;
    const F& future;
    bool is_temporary;
  };

  Generator* generator_ = nullptr;
  std::exception_ptr error_;
};

}  // namespace detail
}  // namespace tensorcall
