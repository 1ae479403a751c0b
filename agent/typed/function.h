#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>
#include <vector>

#include <tensorcall/agent/runtime/future.h>
#include <tensorcall/agent/typed/borrow.h>
#include <tensorcall/wire/codecs.h>

namespace tensorcall {
namespace detail {

template <size_t N>
struct Literal {
  // NOLINTNEXTLINE(google-explicit-constructor, *-avoid-c-arrays)
  constexpr Literal(const char (&given)[N]) { std::copy_n(given, N, text.begin()); }
  std::array<char, N> text{};
};

}  // namespace detail

/// A remote function with a name of its own, for lambdas, overloads and templates:
///
///     inline constexpr Function<"policy.act", int64_t(at::Tensor)> act;
///     registry.add<act>([&](at::Tensor state) { return policy.act(state); });
///     rpc_sync<act>("agent", state);
template <detail::Literal Name, class Signature>
struct Function {
  static constexpr std::string_view name{Name.text.data(), Name.text.size() - 1};
};

/// It is defined in coordination/, of which the agent knows nothing.
template <class T>
class Stream;

namespace detail {

template <class R>
inline constexpr bool kIsStream = false;
template <class T>
inline constexpr bool kIsStream<Stream<T>> = true;

/// How workers know a function. Those that calls point to are never destroyed, because a program
/// may exit with calls in flight.
struct FunctionInfo {
  explicit FunctionInfo(std::string function_name, std::string function_signature = {});

  std::string name;
  /// Such as "(tensor, f64) -> tensor".
  std::string signature;
  uint64_t id;
  uint64_t signature_hash;
};

/// Its mangled name holds that of `F`. Unlike `__PRETTY_FUNCTION__`, that is the same for GCC and
/// Clang, and keeps template arguments.
template <auto F>
struct FunctionTag {};

/// The name of the function in a `FunctionTag`.
std::string qualified_name(const std::type_info& tag);
/// Returns that name without its namespaces and classes.
std::string member_name(const std::type_info& tag);
std::string format_signature(const std::vector<std::string>& parameters, const std::string& result);

/// `type` owns what a view shows. Any other type is its own owner.
template <class T>
struct OwnerOf : std::type_identity<T> {};
template <>
struct OwnerOf<std::string_view> : std::type_identity<std::string> {};
template <class T>
struct OwnerOf<std::span<const T>> : std::type_identity<std::vector<T>> {};
template <class T>
struct OwnerOf<c10::ArrayRef<T>> : std::type_identity<std::vector<T>> {};

/// What travels for a parameter, and is kept on the callee while the handler runs.
template <class P>
using Stored = typename OwnerOf<std::remove_cvref_t<P>>::type;

/// Writes a value as its `Stored` type, and so copies what a view shows.
template <class T>
void write_stored(Writer& out, const T& value) {
  if constexpr (std::is_same_v<T, Stored<T>>) {
    out.write(value);
  } else {
    write_items<typename T::value_type>(out, value);
  }
}

template <class P>
inline constexpr bool kIsOutParameter =
    std::is_lvalue_reference_v<P> && !std::is_const_v<std::remove_reference_t<P>>;

template <class P, class Arg>
void write_argument(Writer& out, Arg&& argument) {
  constexpr bool kIsExact = std::is_same_v<Stored<P>, std::remove_cvref_t<Unborrowed<Arg>>>;
  // A tensor that does not own its memory may view the converted value, which dies here.
  constexpr auto kLending = kIsExact ? Lending::AnyMemory : Lending::OwnedMemory;
  write_lending(out, std::forward<Arg>(argument), kLending, [&]<class Given>(Given&& value) {
    if constexpr (kIsExact) {
      out.write(value);
    } else {
      // A view may point at a temporary of the conversion, which lives as long as this statement.
      write_stored<std::remove_cvref_t<P>>(out, std::forward<Given>(value));
    }
  });
}

template <class C, class R, class... Ps>
struct SignatureOf {
  static_assert(!(kIsFuture<Ps> || ...), "tensorcall: a Future cannot be an argument; use an RRef");
  static_assert(((kIsFuture<Ps> || check_sendable<Stored<Ps>>()) && ...),
                "tensorcall: a parameter's type, or one inside it, has no rpc::Codec");
  static_assert(!(kIsOutParameter<Ps> || ...),
                "tensorcall: a change to a non-const reference parameter would not reach the "
                "caller; take it by value or const reference");

  /// The class of a method, or void.
  using Class = C;
  using Returned = R;
  using Result = Eventual<R>;
  using Parameters = TypeList<Ps...>;

  static std::string describe() {
    return format_signature({wire_name<Stored<Ps>>()...}, wire_name<Result>());
  }

  template <class... Args>
  static void write_arguments([[maybe_unused]] Writer& out, Args&&... arguments) {
    if constexpr (sizeof...(Args) != sizeof...(Ps)) {
      static_assert(sizeof...(Args) == sizeof...(Ps), "tensorcall: wrong number of arguments");
    } else if constexpr (!(std::is_convertible_v<Unborrowed<Args>,
                                                 const std::remove_cvref_t<Ps>&> &&
                           ...)) {
      static_assert(sizeof...(Args) == 0, "tensorcall: an argument does not fit its parameter");
    } else {
      (write_argument<Ps>(out, std::forward<Args>(arguments)), ...);
      (consume(std::forward<Args>(arguments)), ...);  // NOLINT(bugprone-use-after-move)
    }
  }
};

template <class T>
struct Signature {
  static_assert(sizeof(T) == 0, "tensorcall: expected &function, &Class::method or a Function");
};
template <class R, class... Ps, bool NoThrow>
struct Signature<R (*)(Ps...) noexcept(NoThrow)> : SignatureOf<void, R, Ps...> {};
template <class C, class R, class... Ps, bool NoThrow>
struct Signature<R (C::*)(Ps...) noexcept(NoThrow)> : SignatureOf<C, R, Ps...> {};
template <class C, class R, class... Ps, bool NoThrow>
struct Signature<R (C::*)(Ps...) const noexcept(NoThrow)> : SignatureOf<C, R, Ps...> {};
template <Literal Name, class R, class... Ps>
struct Signature<Function<Name, R(Ps...)>> : SignatureOf<void, R, Ps...> {};

template <auto F>
using SignatureFor = Signature<std::remove_cv_t<decltype(F)>>;

/// What a caller of `F` gets.
template <auto F>
using ResultOf = typename SignatureFor<F>::Result;

template <auto F>
const FunctionInfo& function_info() {
  static_assert(std::is_void_v<typename SignatureFor<F>::Class>,
                "tensorcall: call a method through an RRef to its object");
  static const FunctionInfo& info = *[] {
    if constexpr (std::is_class_v<decltype(F)>) {
      return new FunctionInfo(std::string(F.name), SignatureFor<F>::describe());
    } else {
      return new FunctionInfo(qualified_name(typeid(FunctionTag<F>)), SignatureFor<F>::describe());
    }
  }();
  return info;
}

/// The method `F`, which `T` may have inherited, on objects of type `T`.
template <class T, auto F>
const FunctionInfo& method_info() {
  static_assert(std::is_base_of_v<typename SignatureFor<F>::Class, T>,
                "tensorcall: this is not a method of the object's class");
  static const auto& info = *new FunctionInfo(
      cpp_name<T>() + "::" + member_name(typeid(FunctionTag<F>)), SignatureFor<F>::describe());
  return info;
}

/// The decoder for the reply to a call of `F`.
template <auto F>
Decoder result_decoder() {
  if constexpr (kIsStream<ResultOf<F>>) {
    static_assert(!kIsStream<ResultOf<F>>, "tensorcall: call a stream with rpc_stream");
  } else if constexpr (!std::is_void_v<ResultOf<F>>) {
    static_assert(
        check_sendable<ResultOf<F>>(),
        "tensorcall: the result's type has no rpc::Codec; remote() leaves it on the callee");
  }
  return &decode_value<ResultOf<F>>;
}

/// The value of a future that nothing else holds.
template <class T>
T take_result(const FuturePtr& future) {
  [[maybe_unused]] const Value& value = future->value();
  if constexpr (!std::is_void_v<T>) {
    return std::move(value.as<T>());
  }
}

}  // namespace detail
}  // namespace tensorcall
