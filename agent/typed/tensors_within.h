#pragma once

// How to look into arguments and results for their tensors.

#include <algorithm>
#include <concepts>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <ATen/core/Tensor.h>

#include <tensorcall/wire/codecs.h>

namespace tensorcall::detail {

/// Whether a `T` can hold a tensor, and whether it can hold anything else.
struct Contents {
  bool tensors = false;
  bool others = false;
};

template <class T, class... Outer>
constexpr Contents contents_of() {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    return {.tensors = true};
  } else if constexpr (std::is_void_v<T> || (std::is_same_v<T, Outer> || ...)) {
    return {};
  } else if constexpr (requires { typename T::mapped_type; }) {
    return contents_of<typename T::mapped_type, T, Outer...>();  // Keys only name the values.
  } else if constexpr (HasParts<T>) {
    return []<class... Parts>(TypeList<Parts...>) {
      return Contents{(contents_of<std::remove_cv_t<Parts>, T, Outer...>().tensors || ...),
                      (contents_of<std::remove_cv_t<Parts>, T, Outer...>().others || ...)};
    }(typename Codec<T>::Parts{});
  } else {
    return {.others = true};
  }
}

template <class T>
concept OptionalLike =
    (requires(const T& value) { value.has_value(); } && !std::is_aggregate_v<T>) ||
    UniquePointer<std::remove_cv_t<T>>;
template <class T>
concept VariantLike = requires { std::variant_size<std::remove_cv_t<T>>::value; };
template <class T>
concept RangeLike =
    Collection<std::remove_cv_t<T>> || requires(std::remove_cv_t<T>& array) { array.fill({}); };

/// The fields of a tuple, pair or struct, as something that std::apply takes.
template <class T>
decltype(auto) fields_of(T& value) {
  if constexpr (std::is_aggregate_v<T>) {
    return boost::pfr::structure_tie(value);
  } else if constexpr (requires { Codec<std::remove_cv_t<T>>::fields(value); }) {
    return Codec<std::remove_cv_t<T>>::fields(value);
  } else {
    static_assert(!TorchValue<std::remove_cv_t<T>>,
                  "tensorcall: libtorch's dictionaries cannot be batched; use a std::map");
    return value;
  }
}

template <class T>
void find_tensors(T& value, std::vector<at::Tensor*>& found) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    found.push_back(&value);
  } else if constexpr (!contents_of<std::remove_cv_t<T>>().tensors) {
    return;
  } else if constexpr (OptionalLike<T>) {
    if (value) {
      find_tensors(*value, found);
    }
  } else if constexpr (VariantLike<T>) {
    std::visit([&](auto& held) { find_tensors(held, found); }, value);
  } else if constexpr (RangeLike<T>) {
    for (auto& item : value) {
      find_tensors(item, found);
    }
  } else {
    std::apply([&](auto&... fields) { (find_tensors(fields, found), ...); }, fields_of(value));
  }
}

/// Returns whether the two can be rows of one tensor, or are both undefined.
bool can_stack(const at::Tensor& a, const at::Tensor& b);

/// Returns whether the two differ in nothing but the numbers in their tensors.
template <class T>
bool alike(const T& a, const T& b) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    return can_stack(a, b);
  } else if constexpr (!HasParts<T>) {
    static_assert(std::equality_comparable<T>,
                  "tensorcall: a batched function's argument that is not a tensor needs ==");
    return a == b;
  } else if constexpr (OptionalLike<T>) {
    return a && b ? alike(*a, *b) : !a && !b;
  } else if constexpr (VariantLike<T>) {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return ((a.index() == I && b.index() == I && alike(std::get<I>(a), std::get<I>(b))) || ...);
    }(std::make_index_sequence<std::variant_size_v<T>>{});
  } else if constexpr (RangeLike<T>) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(), &alike<typename T::value_type>);
  } else {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return (alike(std::get<I>(fields_of(a)), std::get<I>(fields_of(b))) && ...);
    }(std::make_index_sequence<std::tuple_size_v<std::remove_cvref_t<decltype(fields_of(a))>>>{});
  }
}

}  // namespace tensorcall::detail
