#pragma once

#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <unordered_map>
#include <utility>

#include <tensorcall/agent/typed/constructor.h>
#include <tensorcall/agent/typed/exception_types.h>
#include <tensorcall/agent/typed/function.h>

namespace tensorcall {

struct BatchOptions;

namespace detail {

/// What a handler returned: a value, or a future of one.
struct Outcome {
  Value value;
  FuturePtr deferred = nullptr;
  /// Kept until `deferred` is done, since a coroutine may still refer to them.
  std::shared_ptr<void> arguments = nullptr;
  /// So is the object of a method, unless this is false.
  bool needs_object = true;
};

struct Handler {
  enum class Kind : uint8_t { Function, Constructor, Method, ConcurrentMethod };

  FunctionInfo info;
  Kind kind;
  /// This is null unless the handler is a method.
  const std::type_info* object_type;
  /// Reads the arguments, calls `Reader::finish`, and only then runs the user's code.
  std::function<Outcome(void* object, Reader& in)> run;
};

/// Reads the arguments of something that returns an `R`, and calls it.
template <class R, class F, class... Ps>
Outcome run_handler(F&& function, Reader& in, TypeList<Ps...> /*parameters*/) {
  using Arguments = std::tuple<Stored<Ps>...>;
  Arguments arguments{in.read<Stored<Ps>>()...};
  in.finish();
  if constexpr (kIsFuture<R>) {
    auto kept = std::make_shared<Arguments>(std::move(arguments));
    const R future = std::apply(function, std::move(*kept));
    return {{}, future.state(), std::move(kept)};
  } else if constexpr (kIsStream<R>) {
    auto kept = std::make_shared<Arguments>(std::move(arguments));
    R stream = std::apply(function, std::move(*kept));
    return {std::move(stream).serve(std::move(kept))};
  } else if constexpr (std::is_void_v<R>) {
    std::apply(function, std::move(arguments));
    return {};
  } else {
    return {make_value<Eventual<R>>(std::apply(function, std::move(arguments)))};
  }
}

/// The signatures of the handlers that run Python's pickled calls: of a function, a method, and a
/// method that takes its object's turn.
inline constexpr std::array kPickleSignatures{"(Python function)", "(Python method)",
                                              "(Python method in turn)"};

// Defined in train/, of which the agent knows nothing.
template <class M>
struct ModuleEntry;
template <class O>
struct OptimizerEntry;
// Defined in batcher.h, which only its users need compile.
template <auto F>
struct BatchedEntry;

}  // namespace detail

/// The functions, constructors and methods that peers may run on a worker. Adding two under one
/// name is a UsageError. `init_rpc` takes a copy, so fill it first.
class Registry {
 public:
  /// Adds functions and methods: `add<&scale, &Env::step>()`.
  template <auto... Fs>
  Registry& add() {
    (add_one<Fs>(), ...);
    return *this;
  }

  /// Adds the body of a named Function. Several threads may call it at once. It may return the
  /// result or a Future of it.
  template <auto F, class Body>
  Registry& add(Body body) {
    using Signature = detail::SignatureFor<F>;
    return insert(detail::function_info<F>(), Kind::Function, nullptr,
                  [body = std::make_shared<Body>(std::move(body))](void*, Reader& in) {
                    return run_body<typename Signature::Result>(*body, in,
                                                                typename Signature::Parameters{});
                  });
  }

  /// Adds a function whose concurrent calls are stacked, run once and split, as by a Batcher. A
  /// named Function is also given its body. Needs <tensorcall/agent/batcher.h>.
  template <auto F, class... Body>
  Registry& add_batched(const BatchOptions& options, Body... body) {
    detail::BatchedEntry<F>::add(*this, options, std::move(body)...);
    return *this;
  }

  /// Lets peers call `remote<T>(worker, args...)`. Integers, floats and text match by their kind,
  /// and a number that does not fit is an error.
  template <class T, class... Args>
  Registry& add_constructor() {
    return insert(
        detail::constructor_info<T, Args...>(), Kind::Constructor, nullptr,
        [](void*, Reader& in) { return detail::Outcome{detail::construct<T, Args...>(in)}; });
  }

  /// Adds methods for objects of type `T`, which may have inherited them.
  template <class T, auto... Fs>
  Registry& add_methods() {
    (add_method<T, Fs>(Kind::Method), ...);
    return *this;
  }

  /// Adds methods that do not take turns: they run beside each other and beside any other method of
  /// the object, in no set order, and so must guard its state themselves.
  template <class T, auto... Fs>
  Registry& add_concurrent_methods() {
    (add_method<T, Fs>(Kind::ConcurrentMethod), ...);
    return *this;
  }

  /// Lets peers make a `RemoteModule<M>` here from these arguments, which match as a constructor's
  /// do. Needs <tensorcall/train/remote_module.h>.
  template <class M, class... Args>
  Registry& add_module() {
    detail::ModuleEntry<M>::template add<Args...>(*this);
    return *this;
  }

  /// Lets a DistributedOptimizer use an optimizer that libtorch lacks on this worker's parameters.
  /// Needs <tensorcall/train/optimizer.h>.
  template <class O>
  Registry& add_optimizer() {
    detail::OptimizerEntry<O>::add(*this);
    return *this;
  }

  /// Lets a caller catch an `E` that a handler throws as an `E`, and not as a RemoteError, if both
  /// workers have added it. It travels by its Codec if it has one, and is otherwise made anew from
  /// its `what()`. A type that is not added itself travels as the first added one that it derives
  /// from.
  template <class E>
  Registry& add_exception() {
    exceptions_.add<E>();
    return *this;
  }

  // The rest is for the library's own use.

  const detail::ExceptionTypes& exceptions() const { return exceptions_; }

  using Kind = detail::Handler::Kind;

  Registry& insert(const detail::FunctionInfo& info, Kind kind, const std::type_info* object_type,
                   std::function<detail::Outcome(void*, Reader&)> run);
  bool contains(const detail::FunctionInfo& info) const { return handlers_.contains(info.id); }
  std::vector<detail::FunctionInfo> functions() const;
  /// Throws a ProtocolError that says what is registered instead.
  const detail::Handler& find(uint64_t id, uint64_t signature_hash) const;

 private:
  template <auto F>
  void add_one() {
    static_assert(!std::is_class_v<decltype(F)>, "tensorcall: a Function needs add<f>(body)");
    using Signature = detail::SignatureFor<F>;
    if constexpr (std::is_void_v<typename Signature::Class>) {
      insert(detail::function_info<F>(), Kind::Function, nullptr, [](void*, Reader& in) {
        return detail::run_handler<typename Signature::Returned>(F, in,
                                                                 typename Signature::Parameters{});
      });
    } else {
      add_method<typename Signature::Class, F>(Kind::Method);
    }
  }

  template <class T, auto F>
  void add_method(Kind kind) {
    using Signature = detail::SignatureFor<F>;
    insert(detail::method_info<T, F>(), kind, &typeid(T), [](void* object, Reader& in) {
      return detail::run_handler<typename Signature::Returned>(
          std::bind_front(F, static_cast<T*>(object)), in, typename Signature::Parameters{});
    });
  }

  template <class Result, class Body, class... Ps>
  static detail::Outcome run_body(Body& body, Reader& in, detail::TypeList<Ps...> parameters) {
    using R = std::invoke_result_t<Body&, detail::Stored<Ps>...>;
    return detail::run_handler<std::conditional_t<detail::kIsFuture<R>, Future<Result>, Result>>(
        body, in, parameters);
  }

  std::unordered_multimap<uint64_t, detail::Handler> handlers_;
  detail::ExceptionTypes exceptions_;
};

}  // namespace tensorcall
