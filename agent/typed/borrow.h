#pragma once

#include <type_traits>
#include <utility>

#include <tensorcall/wire/writer.h>

namespace tensorcall {
namespace detail {

/// What `borrow` returns. `T` is a const reference, or else the type of a temporary.
template <class T>
struct Borrowed {
  /// Anywhere but as a call's argument, it is the plain value, which a call copies.
  operator const std::remove_reference_t<T>&() const {  // NOLINT(google-explicit-constructor)
    return value;
  }

  T value;
};

template <class T>
struct Unborrow {
  using type = T;
};
template <class T>
struct Unborrow<Borrowed<T>> {
  using type = std::remove_cvref_t<T>;
};

template <class Arg>
inline constexpr bool kIsBorrowed =
    !std::is_same_v<typename Unborrow<std::remove_cvref_t<Arg>>::type, std::remove_cvref_t<Arg>>;

/// The argument as it would be without `borrow`.
template <class Arg>
using Unborrowed =
    std::conditional_t<kIsBorrowed<Arg>, const typename Unborrow<std::remove_cvref_t<Arg>>::type&,
                       Arg>;

/// Whether the argument is a borrowed temporary that is no tensor. A tensor from its codec may view
/// its memory, which dies before the call is sent.
template <class Arg>
inline constexpr bool kBorrowsTemporary = false;
template <class T>
inline constexpr bool kBorrowsTemporary<Borrowed<T>> =
    !std::is_reference_v<T> && !std::is_same_v<T, at::Tensor>;

/// Calls `write(value)` for an argument that may be borrowed, and lends that much of it if it is.
template <class Arg, class Write>
void write_lending(Writer& out, Arg&& argument, Lending lending, Write write) {
  if constexpr (kIsBorrowed<Arg>) {
    const Lending before = out.set_lending(
        kBorrowsTemporary<std::remove_cvref_t<Arg>> ? Lending::OwnedMemory : lending);
    write(std::as_const(argument.value));
    out.set_lending(before);
  } else {
    write(std::forward<Arg>(argument));
  }
}

/// Empties a temporary that has been written. The message may then be the only holder of its
/// tensors, which so need no copy.
template <class Arg>
void consume([[maybe_unused]] Arg&& argument) {
  if constexpr (!std::is_reference_v<Arg> && !std::is_const_v<Arg> &&
                !std::is_trivially_copyable_v<Arg> && std::is_move_constructible_v<Arg>) {
    [[maybe_unused]] const Arg taken = std::forward<Arg>(argument);
  }
}

}  // namespace detail

/// Passes a tensor, or any value with tensors in it, to a call without a copy:
///
///     auto done = rpc_async<&load>("worker1", borrow(weights));
///
/// Leave those tensors alone until the future is done, or for `remote` until
/// `confirmed_by_owner()`.
template <class T>
auto borrow(T&& value) {
  using Plain = std::remove_cvref_t<T>;
  return detail::Borrowed<std::conditional_t<std::is_reference_v<T>, const Plain&, Plain>>{
      std::forward<T>(value)};
}

}  // namespace tensorcall
