#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/agent/runtime/value.h>
#include <tensorcall/agent/runtime/worker.h>

namespace tensorcall {

/// Who meets in a barrier or an all-gather. The n-th call with given members and tag on one worker
/// meets the n-th on each of the others.
struct GatherOptions {
  /// The caller must be among them. Empty means everyone.
  std::vector<Target> members = {};
  /// Keeps meetings of the same members apart, such as those of different threads.
  std::string tag = {};
  /// An unset timeout is the agent's default, and zero is unlimited.
  std::optional<Duration> timeout = {};
};

namespace detail {

/// How to handle the values of one type, and a list of them.
struct GatherType {
  Decoder decode_one;
  Decoder decode_all;
  Value (*collect)(const std::vector<Value>&);
  const ValueType& all;
};

template <class T>
const GatherType& gather_type() {
  static const GatherType type{&decode_value<T>, &decode_value<std::vector<T>>,
                               [](const std::vector<Value>& values) {
                                 std::vector<T> all;
                                 all.reserve(values.size());
                                 for (const Value& value : values) {
                                   all.push_back(value.as<T>());
                                 }
                                 return make_value<std::vector<T>>(std::move(all));
                               },
                               value_type<std::vector<T>>()};
  return type;
}

}  // namespace detail
}  // namespace tensorcall
