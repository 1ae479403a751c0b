#pragma once

#include <optional>
#include <string>

#include <tensorcall/coordination/queue.h>
#include <tensorcall/rref/rref.h>

namespace tensorcall::detail {

template <class Handle>
concept Publishable = std::same_as<Handle, RRef<typename Handle::value_type>> ||
                      std::same_as<Handle, Queue<typename Handle::value_type>>;

/// A reference or a queue, and the wire name of its type.
struct Publication {
  std::string type;
  RefHandlePtr handle;
};

/// The type of a reference to a Python object. It passes for any reference, since the object is
/// converted, and so checked, when it is fetched.
inline constexpr const char* kPythonReference = "rref<Python>";

void publish(Runtime& agent, const std::string& name, Publication publication);
/// `type` may be `kAnyType`.
Publication lookup(Runtime& agent, const std::string& name, const std::string& type,
                   std::optional<Duration> timeout);

}  // namespace tensorcall::detail
