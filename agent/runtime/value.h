#pragma once

#include <memory>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include <tensorcall/wire/codecs.h>

namespace tensorcall::detail {

struct Value;

/// How an object of another language stands in for a C++ value. Its codec has one as `kForeign`.
struct ForeignType {
  /// Returns something that encodes as the type of that wire name does, or throws.
  Value (*convert)(const void* object, const std::string& wire_name);
  /// Returns null unless the object is a tensor.
  at::Tensor* (*as_tensor)(void* object);
};

/// What compiled code needs to know of a user's type.
struct ValueType {
  const std::type_info& id;
  const std::string& (*wire_name)();
  /// This is null if the type is not Sendable.
  void (*encode)(Writer&, const void*);
  /// This is null if the type is not Sendable or cannot be copied.
  std::shared_ptr<void> (*copy)(const void*);
  const ForeignType* foreign = nullptr;
};

template <class T>
const std::string& cached_wire_name() {
  static const auto& name = *new std::string(wire_name<T>());
  return name;
}

template <class T>
const ValueType& value_type() {
  static const ValueType type = [] {
    ValueType result{typeid(T), &cached_wire_name<T>, nullptr, nullptr};
    if constexpr (std::is_void_v<T>) {
      result.encode = [](Writer&, const void*) {};
    } else if constexpr (Sendable<T>) {
      result.encode = [](Writer& out, const void* object) {
        out.write(*static_cast<const T*>(object));
      };
      if constexpr (requires { Codec<T>::kForeign; }) {
        result.foreign = &Codec<T>::kForeign;
      }
      if constexpr (is_copyable<T>()) {
        result.copy = [](const void* object) -> std::shared_ptr<void> {
          return std::make_shared<T>(*static_cast<const T*>(object));
        };
      }
    }
    return result;
  }();
  return type;
}

/// An object of any type, or none. It lets the templates stay thin over a compiled core.
struct Value {
  std::shared_ptr<void> object;
  const ValueType* type = &value_type<void>();

  template <class T>
  T& as() const {
    return *static_cast<T*>(object.get());
  }

  /// A copy where the type allows one, and otherwise the same object.
  Value copy() const { return {type->copy != nullptr ? type->copy(object.get()) : object, type}; }
};

template <class T, class... Args>
Value make_value(Args&&... args) {
  if constexpr (std::is_void_v<T>) {
    return {};
  } else if constexpr (std::is_constructible_v<T, Args...>) {
    return {std::make_shared<T>(std::forward<Args>(args)...), &value_type<T>()};
  } else {
    return {std::shared_ptr<T>(new T{std::forward<Args>(args)...}), &value_type<T>()};
  }
}

Fence fence_on_devices(const Value& value) noexcept;

/// Returns a fence after this thread's device work on the value. To find the value's tensors
/// this runs its codec, but only in a process that uses a device.
inline Fence fence_after(const Value& value) {
  return devices_in_use().empty() ? Fence() : fence_on_devices(value);
}

/// Reads a whole message as one value.
using Decoder = Value (*)(Reader&);

/// A copy that shares no tensor's memory with the value, and keeps its place in the graph.
Value deep_copy(const Value& value, Decoder decode, const Limits& limits);

template <class T>
Value decode_value(Reader& in) {
  Value value;
  if constexpr (!std::is_void_v<T>) {
    value = make_value<T>(in.read<T>());
  }
  in.finish();
  return value;
}

}  // namespace tensorcall::detail
