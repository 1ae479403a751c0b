#pragma once

// Calls, futures, references, streams, queues and names. Of libtorch it includes only
// ATen/core/Tensor.h.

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

template <auto F, class... Args>
detail::ResultOf<F> rpc_stream(const Target& target, Args&&... arguments) {
  return current_agent().rpc_stream<F>(target, std::forward<Args>(arguments)...);
}

template <auto F, class Targets = std::vector<Target>, class... Args>
std::vector<Future<detail::ResultOf<F>>> broadcast(Targets&& targets, const Args&... arguments) {
  return current_agent().broadcast<F>(std::forward<Targets>(targets), arguments...);
}

template <class T>
auto make_rref(T value) {
  return current_agent().make_rref(std::move(value));
}

template <detail::Publishable Handle>
void publish(const std::string& name, const Handle& handle) {
  current_agent().publish(name, handle);
}

inline void unpublish(const std::string& name) {
  current_agent().unpublish(name);
}

template <detail::Publishable Handle>
Handle lookup(const std::string& name, std::optional<Duration> timeout = {}) {
  return current_agent().lookup<Handle>(name, timeout);
}

inline WorkerInfo wait_for_worker(const std::string& name, std::optional<Duration> timeout = {}) {
  return current_agent().wait_for_worker(name, timeout);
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
