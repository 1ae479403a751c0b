#pragma once

#include <exception>
#include <optional>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <vector>

#include <tensorcall/base/error.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

/// The exception types that callers catch as themselves. See `Registry::add_exception`.
class ExceptionTypes {
 public:
  template <class E>
  void add() {
    static_assert(
        std::is_base_of_v<std::exception, E> && !std::is_final_v<E>,
        "tensorcall: a registered exception derives from std::exception, and is not final");
    static_assert(!std::is_base_of_v<RemoteError, E>,
                  "tensorcall: a RemoteError is caught as itself already");
    static_assert(Sendable<E> || std::is_constructible_v<E, std::string>,
                  "tensorcall: a registered exception needs an rpc::Codec, or a constructor that "
                  "takes its message");
    types_.push_back({cpp_name<E>() + (Sendable<E> ? " as " + wire_name<E>() : ""), &typeid(E),
                      &encode<E>, &rebuild<E>});
  }

  /// Like `Failure::thrown`, with what a caller needs to rebuild a registered exception. This can
  /// run a user's codec.
  Failure describe(const std::exception_ptr& error) const;
  /// Like `Failure::to_exception`. It runs a user's code if the failure has a registered exception.
  std::exception_ptr to_exception(const Failure& failure, const std::string& operation,
                                  const std::string& worker) const;

 private:
  struct Type {
    std::string name;
    const std::type_info* id;
    /// This returns nothing unless the exception has this type, or one that derives from it.
    std::optional<Bytes> (*encode)(const std::exception&);
    std::exception_ptr (*rebuild)(const Bytes&, RemoteOrigin);
  };

  template <class E>
  static std::optional<Bytes> encode(const std::exception& error) {
    const auto* typed = dynamic_cast<const E*>(&error);
    if (typed == nullptr) {
      return std::nullopt;
    }
    if constexpr (Sendable<E>) {
      return pack(*typed);
    } else {
      return error.what();
    }
  }

  template <class E>
  static std::exception_ptr rebuild(const Bytes& content, RemoteOrigin origin) {
    if constexpr (Sendable<E>) {
      return std::make_exception_ptr(WithOrigin<E>(unpack<E>(content), std::move(origin)));
    } else {
      return std::make_exception_ptr(WithOrigin<E>(E(content), std::move(origin)));
    }
  }

  std::optional<EncodedException> encode_if_registered(const std::exception& error) const;

  std::vector<Type> types_;
};

}  // namespace tensorcall::detail
