#pragma once

// Calls, futures and references. Of libtorch it includes only ATen/core/Tensor.h.

#include <string>
#include <utility>
#include <vector>

#include <tensorcall/agent/runtime/this_call.h>
#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/base/environment.h>
#include <tensorcall/base/error.h>
#include <tensorcall/rpc/agent.h>
#include <tensorcall/rpc/options.h>

namespace tensorcall {

/// Joins the group under `name`, and returns once all its members have, or in a dynamic group once
/// those present know of it. From then on peers can run what the registry holds.
Agent init_rpc(const std::string& name, const Registry& registry, const Options& options = {});

/// The agent that the functions below use: in a handler or continuation its own, and elsewhere the
/// oldest that is running. Throws a UsageError if there is none.
AgentView current_agent();

// Each of these is described at the member of AgentView with the same name.

template <auto F, class... Args>
detail::ResultOf<F> rpc_sync(const Target& target, Args&&... arguments) {
  return current_agent().rpc_sync<F>(target, std::forward<Args>(arguments)...);
}

template <auto F, class... Args>
Future<detail::ResultOf<F>> rpc_async(const Target& target, Args&&... arguments) {
  return current_agent().rpc_async<F>(target, std::forward<Args>(arguments)...);
}

template <auto F, class... Args>
RRef<detail::ResultOf<F>> remote(const Target& target, Args&&... arguments) {
  return current_agent().remote<F>(target, std::forward<Args>(arguments)...);
}

template <class T, class... Args>
RRef<T> remote(const Target& target, Args&&... arguments) {
  return current_agent().remote<T>(target, std::forward<Args>(arguments)...);
}

template <class T>
auto make_rref(T value) {
  return current_agent().make_rref(std::move(value));
}

template <class T>
std::vector<T> all_gather(const T& value, const GatherOptions& options = {}) {
  return current_agent().all_gather(value, options);
}

inline void barrier(const GatherOptions& options = {}) {
  current_agent().barrier(options);
}

inline WorkerInfo get_worker_info() {
  return current_agent().get_worker_info();
}

inline WorkerInfo get_worker_info(const Target& worker) {
  return current_agent().get_worker_info(worker);
}

inline std::vector<WorkerInfo> get_workers() {
  return current_agent().get_workers();
}

}  // namespace tensorcall
