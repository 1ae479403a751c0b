#pragma once

#include <cmath>
#include <concepts>
#include <limits>
#include <string>
#include <string_view>
#include <tuple>

#include <tensorcall/agent/typed/function.h>
#include <tensorcall/base/error.h>

// A caller of `remote<T>(worker, 42)` does not see the constructor's parameters, only its own
// arguments. So both sides describe numbers and text by their kind, and the callee narrows them.

namespace tensorcall::detail {

template <class A>
struct ByKind {
  static_assert(check_sendable<Stored<A>>(),
                "tensorcall: a constructor argument's type has no rpc::Codec");
  static std::string name() { return wire_name<Stored<A>>(); }
  static void write(Writer& out, const A& value) { write_stored(out, value); }
  static Stored<A> read(Reader& in) { return in.read<Stored<A>>(); }
};

template <class A>
  requires(Number<A> && std::integral<A>)
struct ByKind<A> {
  static std::string name() { return "integer"; }
  static void write(Writer& out, A value) {
    out.write(std::is_signed_v<A> && static_cast<int64_t>(value) < 0);
    out.write(static_cast<uint64_t>(value));
  }
  static A read(Reader& in) {
    const bool negative = in.read<bool>();
    const auto bits = in.read<uint64_t>();
    using Range = std::numeric_limits<A>;
    if (negative ? static_cast<int64_t>(bits) < static_cast<int64_t>(Range::min())
                 : bits > static_cast<uint64_t>(Range::max())) {
      throw ProtocolError(
          (negative ? std::to_string(static_cast<int64_t>(bits)) : std::to_string(bits)) +
          " is out of range for the constructor's " + wire_name<A>());
    }
    return static_cast<A>(bits);
  }
};

template <class A>
  requires(Number<A> && std::floating_point<A>)
struct ByKind<A> {
  static std::string name() { return "float"; }
  static void write(Writer& out, double value) { out.write(value); }
  static A read(Reader& in) {
    const auto value = in.read<double>();
    if (std::isfinite(value) && std::abs(value) > std::numeric_limits<A>::max()) {
      throw ProtocolError("a number is out of range for the constructor's " + wire_name<A>());
    }
    return static_cast<A>(value);
  }
};

template <class A>
  requires(std::same_as<A, const char*> || std::same_as<A, char*>)
struct ByKind<A> : ByKind<std::string_view> {};

/// The type by which an argument is matched.
template <class Arg>
using MatchedAs = std::decay_t<const std::remove_reference_t<Unborrowed<Arg>>>;

template <class T, class... Args>
const FunctionInfo& constructor_info() {
  static const auto& info = *new FunctionInfo(
      "new " + cpp_name<T>(), "(" + join({ByKind<MatchedAs<Args>>::name()...}) + ")");
  return info;
}

template <class... Args>
void write_constructor_arguments([[maybe_unused]] Writer& out, Args&&... arguments) {
  (write_lending(out, arguments, Lending::AnyMemory,
                 [&](const auto& value) { ByKind<MatchedAs<Args>>::write(out, value); }),
   ...);
  (consume(std::forward<Args>(arguments)), ...);
}

/// Makes a `T` from the rest of the message.
template <class T, class... Args>
Value construct(Reader& in) {
  std::tuple<decltype(ByKind<std::decay_t<Args>>::read(in))...> arguments{
      ByKind<std::decay_t<Args>>::read(in)...};
  in.finish();
  return std::apply([](auto&... parts) { return make_value<T>(std::move(parts)...); }, arguments);
}

}  // namespace tensorcall::detail
