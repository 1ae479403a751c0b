// What the monitoring tests' workers do.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "support/probes.h"

namespace tensorcall::test::monitoring {

/// A name that no output may hold as it is.
inline constexpr Function<"a\"b\\c\n\x1b[2J\xff é", void(Gate)> awkward;

inline at::Tensor doubled(const at::Tensor& tensor) {
  return tensor * 2;
}

inline void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&doubled>().add<awkward>(&wait_at);
}

/// Ready to start as a member of a dynamic group.
inline Setup newcomer(const std::string& name, const std::string& init_method) {
  return dynamic_member(name, init_method, serve);
}

/// Zeros if there is none.
inline FunctionStats function_named(const Stats& stats, const std::string& end_of_name) {
  const auto found = std::ranges::find_if(stats.functions, [&](const FunctionStats& function) {
    return function.name.ends_with(end_of_name);
  });
  return found == stats.functions.end() ? FunctionStats() : *found;
}

/// A request is counted a moment after its reply has gone.
inline Stats settled_stats(const AgentView& agent) {
  Stats stats;
  REQUIRE(eventually([&] { return (stats = agent.stats()).oldest_calls.empty(); }));
  return stats;
}

}  // namespace tensorcall::test::monitoring
