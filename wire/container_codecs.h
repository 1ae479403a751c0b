#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <variant>

#include <tensorcall/wire/scalar_codecs.h>

namespace tensorcall {
namespace detail {

/// Any container that can be filled at its end: vector, deque, list, and the sets and maps.
template <class T>
concept Collection = std::default_initializable<T> && !std::is_aggregate_v<T> &&
                     requires(T& items, typename T::value_type&& item) {
                       { items.size() } -> std::convertible_to<size_t>;
                       items.begin();
                       items.insert(items.end(), std::move(item));
                     };

template <class T>
concept NumberBuffer = Number<typename T::value_type> && requires(T& items) {
  { items.data() } -> std::same_as<typename T::value_type*>;
  items.resize(size_t{});
};

/// The target of a pointer to a polymorphic base could be of a derived type, and would be sliced.
template <class P, class T = typename P::element_type>
concept UniquePointer = std::same_as<P, std::unique_ptr<T>> && requires { sizeof(T); } &&
                        (!std::is_polymorphic_v<T> || std::is_final_v<T>);

template <class T>
constexpr std::string_view collection_name() {
  if constexpr (requires { typename T::mapped_type; }) {
    return "map";
  } else if constexpr (requires { typename T::key_type; }) {
    return "set";
  } else {
    return "list";
  }
}

/// The codec of pairs and tuples.
template <class Tuple, class... Ts>
struct TupleCodec {
  using Parts = TypeList<Ts...>;
  static constexpr std::string_view name = "tuple";
  static void encode(Writer& out, const Tuple& value) {
    std::apply([&](const auto&... parts) { (out.write(parts), ...); }, value);
  }
  // Braces read from left to right, which a function's arguments do not promise.
  static Tuple decode([[maybe_unused]] Reader& in) {
    return Tuple{in.read<std::remove_cv_t<Ts>>()...};
  }
};

/// Gives an item that wrote nothing one byte, so that a count is always bounded by the message.
template <class T>
void write_item(Writer& out, const T& item) {
  const size_t before = out.message().body.size();
  out.write(item);
  if (out.message().body.size() == before) {
    out.write(uint8_t{0});
  }
}

template <class Item, class Items>
void write_items(Writer& out, const Items& items) {
  out.write_size(items.size());
  if constexpr (Number<Item> && requires { items.data(); }) {
    out.write_bytes(items.data(), items.size() * sizeof(Item));
  } else {
    for (const auto& item : items) {
      write_item<Item>(out, item);
    }
  }
}

template <class T>
T read_item(Reader& in) {
  const size_t before = in.remaining();
  T item = in.read<T>();
  if (in.remaining() == before) {
    in.read<uint8_t>();
  }
  return item;
}

}  // namespace detail

template <detail::Collection T>
struct Codec<T> {
  using Item = typename T::value_type;
  using Parts = detail::TypeList<Item>;
  static constexpr std::string_view name = detail::collection_name<T>();

  static void encode(Writer& out, const T& items) { detail::write_items<Item>(out, items); }

  static T decode(Reader& in) {
    T items;
    if constexpr (detail::NumberBuffer<T>) {
      items.resize(in.read_count(sizeof(Item)));
      in.read_bytes(items.data(), items.size() * sizeof(Item));
    } else {
      for (size_t count = in.read_count(); count > 0; --count) {
        items.insert(items.end(), detail::read_item<Item>(in));
      }
    }
    return items;
  }
};

template <class T, size_t N>
struct Codec<std::array<T, N>> {
  using Parts = detail::TypeList<T>;
  static constexpr std::string_view name = "array";
  static constexpr size_t kExtent = N;

  static void encode(Writer& out, const std::array<T, N>& items) {
    for (const T& item : items) {
      out.write(item);
    }
  }

  static std::array<T, N> decode(Reader& in) {
    if constexpr (std::default_initializable<T>) {
      std::array<T, N> items{};
      for (T& item : items) {
        item = in.read<T>();
      }
      return items;
    } else {
      return [&]<size_t... I>(std::index_sequence<I...>) {
        return std::array<T, N>{(static_cast<void>(I), in.read<T>())...};
      }(std::make_index_sequence<N>{});
    }
  }
};

template <class A, class B>
struct Codec<std::pair<A, B>> : detail::TupleCodec<std::pair<A, B>, A, B> {};

template <class... Ts>
struct Codec<std::tuple<Ts...>> : detail::TupleCodec<std::tuple<Ts...>, Ts...> {};

template <class T>
struct Codec<std::optional<T>> {
  using Parts = detail::TypeList<T>;
  static constexpr std::string_view name = "optional";
  static void encode(Writer& out, const std::optional<T>& value) {
    out.write(value.has_value());
    if (value) {
      out.write(*value);
    }
  }
  static std::optional<T> decode(Reader& in) {
    return in.read<bool>() ? std::optional<T>(in.read<T>()) : std::nullopt;
  }
};

template <detail::UniquePointer P>
struct Codec<P> {
  using T = std::remove_cv_t<typename P::element_type>;
  using Parts = detail::TypeList<T>;
  static constexpr std::string_view name = "optional";
  static void encode(Writer& out, const P& pointer) {
    out.write(pointer != nullptr);
    if (pointer) {
      out.write(*pointer);
    }
  }
  static P decode(Reader& in) {
    return in.read<bool>() ? std::make_unique<T>(in.read<T>()) : nullptr;
  }
};

template <class... Ts>
struct Codec<std::variant<Ts...>> {
  using Variant = std::variant<Ts...>;
  using Parts = detail::TypeList<Ts...>;
  static constexpr std::string_view name = "variant";

  static void encode(Writer& out, const Variant& value) {
    out.write_size(value.index());
    std::visit([&](const auto& alternative) { out.write(alternative); }, value);
  }
  static Variant decode(Reader& in) { return decode_from<0>(in, in.read_size()); }

 private:
  template <size_t I>
  static Variant decode_from(Reader& in, uint64_t index) {
    if constexpr (I == sizeof...(Ts)) {
      Reader::fail("a variant has no alternative " + std::to_string(index));
    } else if (index == I) {
      return Variant(std::in_place_index<I>, in.read<std::variant_alternative_t<I, Variant>>());
    } else {
      return decode_from<I + 1>(in, index);
    }
  }
};

}  // namespace tensorcall
