#pragma once

// Backward passes through remote calls. Calls made inside a context are recorded in it, and the
// gradients of its passes are kept in it, each on its leaf's worker.

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include <tensorcall/agent/runtime/scope.h>
#include <tensorcall/autograd/leaf_gradient.h>
#include <tensorcall/rref/rref.h>

namespace tensorcall::detail {

/// An Agent or an AgentView, which belong to a higher layer.
template <class T>
concept AnyAgent = requires(const T& agent) {
  { agent.core() } -> std::convertible_to<std::shared_ptr<Runtime>>;
};

/// Deduced, so that a braced list always means a list of roots.
template <class T>
concept TensorRef = std::same_as<T, RRef<at::Tensor>>;

void backward_from_ref(const std::shared_ptr<Runtime>& agent, uint64_t context,
                       const RRef<at::Tensor>& root, bool retain_graph,
                       std::optional<Duration> timeout);

}  // namespace tensorcall::detail

namespace tensorcall::autograd {

/// Unique across the group, and never 0.
using ContextId = uint64_t;

/// Adds the gradient of the sum of `roots`, which are scalars, to the context on every worker that
/// the graph reaches, and returns when all have theirs. Zero is an unlimited timeout; the default
/// is the agent's.
void backward(ContextId context, const std::vector<at::Tensor>& roots, bool retain_graph = false,
              std::optional<Duration> timeout = {});

/// Runs a backward pass from a referenced scalar, on whichever worker it lives.
template <detail::TensorRef Ref>
void backward(ContextId context, const Ref& root, bool retain_graph = false,
              std::optional<Duration> timeout = {}) {
  detail::backward_from_ref(detail::scope_agent(), context, root, retain_graph, timeout);
}

/// libtorch's own backward, into each leaf's `grad()`. Only the owner can do this.
void backward(const RRef<at::Tensor>& root, bool retain_graph = false);

/// The gradient that the context holds for a leaf on this worker, or an undefined tensor. It shares
/// no memory with another gradient. Throws a UsageError if the context is not open here.
at::Tensor gradient(ContextId context, const at::Tensor& leaf);

/// All that the context holds on this worker, in no particular order.
std::vector<LeafGradient> gradients(ContextId context);

/// The context that this thread's calls are made in, unless it has closed.
std::optional<ContextId> current_context();

/// Makes an open context current on this thread, until it is destroyed. Handlers, continuations and
/// coroutines need none: the context follows them.
class Scope {
 public:
  /// Throws a UsageError if the context is not open on this worker.
  explicit Scope(ContextId context) : Scope(detail::scope_agent(), context) {}
  /// A process that holds several agents names one here.
  template <detail::AnyAgent A>
  Scope(const A& agent, ContextId context) : Scope(agent.core(), context) {}
  /// This is for the library's own use.
  Scope(std::shared_ptr<detail::Runtime> agent, ContextId context);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

 private:
  friend class Context;

  std::shared_ptr<detail::Runtime> agent_;
  ContextId context_;
  detail::CallScope outer_;
};

/// Opens a context, which is current on this thread until it is destroyed. It then closes on every
/// worker that it reached, and its gradients go with it.
class Context {
 public:
  /// Throws a UsageError if this thread is already in a context.
  Context() : Context(detail::scope_agent()) {}
  /// A process that holds several agents names one here.
  template <detail::AnyAgent A>
  explicit Context(const A& agent) : Context(agent.core()) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  ContextId id() const { return scope_.context_; }

  // As the free functions of the same name. Any thread may call them.

  void backward(const std::vector<at::Tensor>& roots, bool retain_graph = false,
                std::optional<Duration> timeout = {}) const;

  template <detail::TensorRef Ref>
  void backward(const Ref& root, bool retain_graph = false,
                std::optional<Duration> timeout = {}) const {
    detail::backward_from_ref(scope_.agent_, id(), root, retain_graph, timeout);
  }

 private:
  explicit Context(const std::shared_ptr<detail::Runtime>& agent);

  Scope scope_;
};

}  // namespace tensorcall::autograd
