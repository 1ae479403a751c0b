#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>
#include <vector>

namespace tensorcall {

class Reader;
class Writer;

/// Says how a `T` travels. Specialise it for a type that is not a plain aggregate:
///
///     template <> struct tensorcall::Codec<Pose> {
///       static constexpr std::string_view name = "Pose";
///       static void encode(Writer& out, const Pose& pose);
///       static Pose decode(Reader& in);
///     };
///
/// Workers compare `name` to see that they mean the same type. Change it when the encoding changes.
template <class T>
struct Codec {};

namespace detail {

/// A codec for a composite type lists what it holds as `using Parts = TypeList<...>`. That of a
/// handle through which values pass, such as a queue, has `using Carried = T`.
template <class... Ts>
struct TypeList {};

template <class T>
concept HasCodec = requires { &Codec<T>::decode; };

template <class T>
concept HasParts = requires { typename Codec<T>::Parts; };

// `Outer` holds the types being examined, which ends the walk through a recursive one.
template <class T, class... Outer>
constexpr bool is_sendable() {
  if constexpr ((std::is_same_v<T, Outer> || ...)) {
    return true;
  } else if constexpr (HasParts<T>) {
    return []<class... Parts>(TypeList<Parts...>) {
      return (is_sendable<std::remove_cv_t<Parts>, T, Outer...>() && ...);
    }(typename Codec<T>::Parts{});
  } else {
    return HasCodec<T>;
  }
}

/// Compilers name `T` when this fails.
template <class T>
struct MissingCodec {
  static_assert(HasCodec<T>, "tensorcall: the type at fault is the one in MissingCodec<>");
};

/// Returns what `is_sendable` does, and makes the compiler name the innermost types that have no
/// codec.
template <class T, class... Outer>
constexpr bool check_sendable() {
  if constexpr (is_sendable<T, Outer...>()) {
    return true;
  } else if constexpr (HasParts<T>) {
    return []<class... Parts>(TypeList<Parts...>) {
      return (check_sendable<std::remove_cv_t<Parts>, T, Outer...>() && ...);
    }(typename Codec<T>::Parts{});
  } else {
    return sizeof(MissingCodec<T>) == 0;
  }
}

/// A container claims to have a copy constructor even if its items have none, so this asks those.
template <class T, class... Outer>
constexpr bool is_copyable() {
  if constexpr (!(std::is_same_v<T, Outer> || ...) && HasParts<T>) {
    return std::is_copy_constructible_v<T> && []<class... Parts>(TypeList<Parts...>) {
      return (is_copyable<std::remove_cv_t<Parts>, T, Outer...>() && ...);
    }(typename Codec<T>::Parts{});
  } else {
    return std::is_copy_constructible_v<T>;
  }
}

}  // namespace detail

/// Whether a `T`, and all that it holds, has a codec.
template <class T>
concept Sendable = detail::is_sendable<std::remove_cvref_t<T>>();

namespace detail {

/// Returns "name<a, b>", or just "name" with no parts. With labels it is "name<x: a, y: b>".
std::string compose_name(std::string_view name, std::vector<std::string> parts,
                         const std::vector<std::string>& labels = {});
/// Returns "a, b".
std::string join(const std::vector<std::string>& parts);
/// Returns the field's name that ends a compiler's spelling of a field's address.
std::string last_identifier_in(std::string_view text);
/// The C++ name of a pointer's target, spelled alike under GCC and Clang.
std::string pointee_name(const std::type_info& pointer);

template <class T>
std::string cpp_name() {
  return pointee_name(typeid(T*));  // A pointer, because T may be incomplete.
}

/// The shape of a `T` on the wire, such as "list<struct<state: tensor, reward: f64>>".
template <class T, class... Outer>
std::string wire_name() {
  if constexpr ((std::is_same_v<T, Outer> || ...)) {
    size_t levels_up = 1;
    static_cast<void>(((std::is_same_v<T, Outer> || (++levels_up, false)) || ...));
    return "outer" + std::to_string(levels_up);
  } else if constexpr (std::is_void_v<T>) {
    return "void";
  } else if constexpr (requires { typename Codec<T>::Carried; }) {
    return compose_name(Codec<T>::name, {wire_name<typename Codec<T>::Carried, T, Outer...>()});
  } else if constexpr (!Sendable<T>) {
    return cpp_name<T>();
  } else if constexpr (requires { Codec<T>::make_name(); }) {
    return Codec<T>::make_name();
  } else if constexpr (HasParts<T>) {
    return []<class... Parts>(TypeList<Parts...>) {
      std::string name(Codec<T>::name);
      if constexpr (requires { Codec<T>::kExtent; }) {
        name += std::to_string(Codec<T>::kExtent);
      }
      std::vector<std::string> labels;
      if constexpr (requires { Codec<T>::part_names(); }) {
        labels = Codec<T>::part_names();
      }
      return compose_name(name, {wire_name<std::remove_cv_t<Parts>, T, Outer...>()...}, labels);
    }(typename Codec<T>::Parts{});
  } else {
    return std::string(Codec<T>::name);
  }
}

}  // namespace detail
}  // namespace tensorcall
