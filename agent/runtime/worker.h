#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <tensorcall/base/time.h>

namespace tensorcall {

/// A member of the group.
struct WorkerInfo {
  std::string name;
  int rank = 0;

  friend auto operator<=>(const WorkerInfo&, const WorkerInfo&) = default;
};

/// The end of a member, as another sees it.
struct PeerLoss {
  WorkerInfo worker;
  /// Such as "worker1 was lost: it closed the connection".
  std::string cause;
  /// It left a dynamic group by `shutdown`.
  bool graceful = false;
};

/// Whom to call: a name, a rank or a WorkerInfo, and optionally a timeout, as in
/// `{"worker1", 100ms}`. A timeout of zero is unlimited.
struct Target {
  // NOLINTBEGIN(google-explicit-constructor)
  template <std::convertible_to<std::string_view> Name>
  Target(const Name& worker, std::optional<Duration> limit = {})
      : name(std::string_view(worker)), timeout(limit) {}

  template <std::integral Index>
  Target(Index worker, std::optional<Duration> limit = {})
      : rank(static_cast<int64_t>(worker)), timeout(limit) {}

  Target(const WorkerInfo& worker, std::optional<Duration> limit = {})
      : name(worker.name), rank(worker.rank), timeout(limit) {}
  // NOLINTEND(google-explicit-constructor)

  std::optional<std::string> name;
  std::optional<int64_t> rank;
  std::optional<Duration> timeout;
};

}  // namespace tensorcall

template <>
struct std::hash<tensorcall::WorkerInfo> {
  size_t operator()(const tensorcall::WorkerInfo& worker) const noexcept {
    return std::hash<std::string>{}(worker.name) ^ static_cast<size_t>(worker.rank);
  }
};
