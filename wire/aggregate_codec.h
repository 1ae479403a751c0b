#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include <boost/pfr/core.hpp>

#include <tensorcall/wire/reader.h>
#include <tensorcall/wire/writer.h>

namespace tensorcall {
namespace detail {

// Boost.PFR stops the compiler at an aggregate that it cannot take apart. Such a type can still
// live behind a reference, so these probes find it first and it is merely not Sendable.

template <class T>
struct AnyBaseOf {
  template <class Base>
    requires(std::is_base_of_v<Base, T> && !std::is_same_v<Base, T>)
  operator Base() const;  // NOLINT(google-explicit-constructor)
};

template <class T, size_t>
struct AnyFieldOf {
  template <class Field>
    requires(!std::is_same_v<Field, T>)
  operator Field() const;  // NOLINT(google-explicit-constructor)
};

template <class T>
constexpr bool has_base_class() {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#pragma GCC diagnostic ignored "-Wmissing-braces"
  if constexpr (requires { T{AnyBaseOf<T>{}}; }) {
    // A first field such as std::any takes anything, and not only a base.
    return !requires { T{AnyBaseOf<void>{}}; };
  }
#pragma GCC diagnostic pop
  return false;
}

// Braces spread a C array over many initialisers, and parentheses do not.
template <class T>
constexpr bool has_only_plain_fields() {
#ifdef __cpp_aggregate_paren_init
  return []<size_t... I>(std::index_sequence<I...>) {
    return requires { T(std::declval<AnyFieldOf<T, I>>()...); };
  }(std::make_index_sequence<boost::pfr::tuple_size_v<T>>{});
#else
  return true;
#endif
}

template <class T>
concept PlainAggregate = std::is_class_v<T> && std::is_aggregate_v<T> && !requires {
  std::tuple_size<T>::value;
} && std::is_move_constructible_v<T> && !has_base_class<T>() && has_only_plain_fields<T>();

// The names of an aggregate's fields, which compilers spell out in a function's pretty name.
// boost::pfr::get_name would need Boost 1.84, and refuses a struct that is local to a function.

/// Room for a `T` that is never constructed. Only the addresses of its fields are taken.
template <class T>
union Unconstructed {
  constexpr Unconstructed() : nothing{} {}
  ~Unconstructed() {}  // NOLINT(modernize-use-equals-default): that would be deleted.

  char nothing;
  T value;
};

template <class T>
inline constinit const Unconstructed<T> kUnconstructed;

/// Clang before 18 takes a field's address as a template argument only inside a struct.
template <class Field>
struct FieldAddress {
  const Field* field;
};

/// `T` gives an instance the linkage of the struct, which may be local to its file.
template <class T, auto Address>
const char* pretty_name_with() {
  return __PRETTY_FUNCTION__;
}

template <class T, size_t I>
std::string field_name() {
  using Address = FieldAddress<boost::pfr::tuple_element_t<I, T>>;
  return last_identifier_in(
      pretty_name_with<T, Address{std::addressof(boost::pfr::get<I>(kUnconstructed<T>.value))}>());
}

template <class T, class Indices = std::make_index_sequence<boost::pfr::tuple_size_v<T>>>
struct AggregateCodec;

template <class T, size_t... I>
struct AggregateCodec<T, std::index_sequence<I...>> {
  using Parts = TypeList<boost::pfr::tuple_element_t<I, T>...>;
  static constexpr std::string_view name = "struct";
  static std::vector<std::string> part_names() { return {field_name<T, I>()...}; }

  static void encode([[maybe_unused]] Writer& out, [[maybe_unused]] const T& value) {
    (out.write(boost::pfr::get<I>(value)), ...);
  }
  static T decode([[maybe_unused]] Reader& in) {
    return T{in.read<std::remove_cv_t<boost::pfr::tuple_element_t<I, T>>>()...};
  }
};

}  // namespace detail

template <detail::PlainAggregate T>
struct Codec<T> : detail::AggregateCodec<T> {};

}  // namespace tensorcall
