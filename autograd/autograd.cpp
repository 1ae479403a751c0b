#include <c10/core/InferenceMode.h>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/autograd/contexts.h>
#include <tensorcall/autograd/replace_gradient.h>

namespace tensorcall {
namespace {

using detail::Runtime;

void check_roots(const std::vector<at::Tensor>& roots) {
  if (roots.empty()) {
    throw UsageError("backward needs at least one root");
  }
  for (size_t i = 0; i < roots.size(); ++i) {
    const at::Tensor& root = roots[i];
    const auto refuse = [i](const std::string& reason) {
      return UsageError("root " + std::to_string(i) + " of backward " + reason);
    };
    if (!root.defined()) {
      throw refuse("is undefined");
    }
    if (root.numel() != 1 || root.is_complex()) {
      throw refuse(c10::str("must be a real scalar, and is a ", root.scalar_type(),
                            " tensor of shape ", root.sizes()));
    }
    if (!root.grad_fn()) {
      throw refuse(
          "has no graph: it was not computed from a tensor that requires gradients, or "
          "gradients were off");
    }
  }
}

void run_backward(Runtime& agent, uint64_t context, const std::vector<at::Tensor>& roots,
                  bool retain_graph, std::optional<Duration> timeout) {
  agent.fork_guard().check("Context");
  check_roots(roots);
  agent.contexts().run_pass(context, detail::Roots::of(roots), retain_graph,
                            timeout.value_or(agent.rpc_timeout()));
}

uint64_t open_context(Runtime& agent) {
  if (const auto current = autograd::current_context()) {
    throw UsageError("this thread is already in autograd context " + std::to_string(*current) +
                     ", and contexts do not nest");
  }
  return agent.contexts().open();
}

}  // namespace

// Fetching the scalar in the context makes it a root here, whose one gradient goes to the owner.
void detail::backward_from_ref(const std::shared_ptr<Runtime>& agent, uint64_t context,
                               const RRef<at::Tensor>& root, bool retain_graph,
                               std::optional<Duration> timeout) {
  agent->fork_guard().check("Context");
  agent->contexts().tape_of(context);
  CallScope scope = scope_for(agent);
  scope.context = context;
  const c10::InferenceMode recording(false);  // This also turns gradients on.
  const ScopeGuard guard(std::move(scope));
  run_backward(*agent, context, {timeout ? root.to_here(*timeout) : root.to_here()}, retain_graph,
               timeout);
}

detail::BackwardTraces detail::backward_traces(uint64_t context) {
  return scope_agent()->contexts().tape_of(context)->traces();
}

void detail::replace_gradient(uint64_t context, const at::Tensor& leaf, at::Tensor gradient) {
  scope_agent()->contexts().tape_of(context)->replace(leaf, std::move(gradient));
}

namespace autograd {

void backward(ContextId context, const std::vector<at::Tensor>& roots, bool retain_graph,
              std::optional<Duration> timeout) {
  run_backward(*detail::scope_agent(), context, roots, retain_graph, timeout);
}

void backward(const RRef<at::Tensor>& root, bool retain_graph) {
  if (!root.is_owner()) {
    const std::string owner = root.owner().name;
    throw UsageError("backward from a value that lives on " + owner + " needs an autograd context",
                     owner);
  }
  const at::Tensor value = root.to_here();
  check_roots({value});
  value.backward({}, retain_graph);
}

at::Tensor gradient(ContextId context, const at::Tensor& leaf) {
  return detail::scope_agent()->contexts().tape_of(context)->gradient(leaf);
}

std::vector<LeafGradient> gradients(ContextId context) {
  return detail::scope_agent()->contexts().tape_of(context)->gradients();
}

std::optional<ContextId> current_context() {
  const detail::CallScope& scope = detail::current_scope();
  // A context that was closed elsewhere is still in this thread's scope.
  const bool is_open = scope.context != 0 && scope.agent->contexts().find(scope.context);
  return is_open ? std::optional(scope.context) : std::nullopt;
}

Scope::Scope(std::shared_ptr<Runtime> agent, ContextId context)
    : agent_(std::move(agent)), context_(context) {
  agent_->contexts().tape_of(context);
  detail::CallScope scope = detail::scope_for(agent_);
  scope.context = context;
  outer_ = detail::exchange_scope(std::move(scope));
}

Scope::~Scope() {
  // A Context may be destroyed on a thread that never was in it.
  detail::CallScope& scope = detail::current_scope();
  if (scope.context != context_ || scope.agent != agent_) {
    return;
  }
  if (outer_.agent == agent_) {
    scope.context = outer_.context;  // A coroutine may have come into another turn since.
  } else {
    scope = std::move(outer_);
  }
}

Context::Context(const std::shared_ptr<Runtime>& agent) : scope_(agent, open_context(*agent)) {}

Context::~Context() {
  if (!scope_.agent_->fork_guard().inherited()) {
    scope_.agent_->contexts().close(id());
  }
}

void Context::backward(const std::vector<at::Tensor>& roots, bool retain_graph,
                       std::optional<Duration> timeout) const {
  run_backward(*scope_.agent_, id(), roots, retain_graph, timeout);
}

}  // namespace autograd
}  // namespace tensorcall
