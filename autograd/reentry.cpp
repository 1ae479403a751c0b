#include <algorithm>
#include <mutex>
#include <string_view>
#include <typeinfo>

#include <ATen/ops/ones_like.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <tensorcall/autograd/reentry.h>

namespace tensorcall::detail {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::variable_list;

/// The leaves whose `grad()` shows a gradient for the length of some run, on any thread.
struct ShownLeaves {
  static ShownLeaves& instance() {
    static auto& shown = *new ShownLeaves;
    return shown;
  }

  std::mutex mutex;
  std::unordered_set<const c10::TensorImpl*> leaves;
};

bool may_run_user_code(Node& node) {
  // This is the start of the mangled names in torch::autograd::generated, which holds libtorch's
  // own formulas. Where names are mangled in another way, those nodes are merely observed too.
  const bool is_formula =
      std::string_view(typeid(node).name()).starts_with("N5torch8autograd9generated");
  return (node.num_outputs() > 0 && !is_formula) || !node.tensor_pre_hooks().empty() ||
         !node.pre_hooks().empty() || !node.post_hooks().empty();
}

bool has_shape_of(const at::Tensor& tensor, const Edge& edge) {
  return edge.is_valid() && edge.function->input_metadata(edge.input_nr).is_same_shape(tensor);
}

/// An edge into each leaf that `roots` lead to. Throws a UsageError if they lead to another worker.
edge_list ends_of(const edge_list& roots) {
  edge_list ends;
  std::unordered_set<const Node*> seen;
  for (edge_list stack = roots; !stack.empty();) {
    const Edge edge = std::move(stack.back());
    stack.pop_back();
    if (!edge.is_valid() || !seen.insert(edge.function.get()).second) {
      continue;
    }
    if (dynamic_cast<const ReceiveNode*>(edge.function.get()) != nullptr) {
      ReceiveNode::refuse_local_backward();
    }
    const edge_list& next = edge.function->next_edges();
    if (next.empty()) {
      ends.push_back(edge);
    }
    stack.insert(stack.end(), next.begin(), next.end());
  }
  return ends;
}

}  // namespace

Roots Roots::of(const std::vector<at::Tensor>& scalars) {
  const c10::InferenceMode not_inference(false);
  Roots roots;
  for (const at::Tensor& scalar : scalars) {
    roots.edges.push_back(torch::autograd::impl::gradient_edge(scalar));
    roots.gradients.push_back(at::ones_like(scalar));
  }
  return roots;
}

Reentry::Guard::Guard(Reentry& reentry, Node& node) : outer_(exchange(&reentry)) {
  // An observer slows every operator down a little, so most nodes run without one.
  if (may_run_user_code(node)) {
    observer_ = at::addThreadLocalCallback(at::RecordFunctionCallback(nullptr, &note_outputs)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}));
  }
}

Reentry::Guard::~Guard() {
  if (observer_) {
    at::removeCallback(*observer_);
  }
  exchange(outer_);
}

Reentry::~Reentry() {
  for (auto& [key, lookalike] : lookalikes_) {
    if (lookalike.hidden) {
      lookalike.leaf.mutable_grad() = std::move(*lookalike.hidden);
      ShownLeaves& shown = ShownLeaves::instance();
      const std::scoped_lock lock(shown.mutex);
      shown.leaves.erase(key);
    }
  }
}

void Reentry::note_outputs(const at::RecordFunction& operation, at::ObserverContext* /*unused*/) {
  Reentry* const reentry = running();
  if (reentry == nullptr) {
    return;
  }
  const auto note = [reentry](const c10::IValue& output) {
    // An operator can return its argument. If that is a weight, it requires gradients already.
    if (output.isTensor() && !output.toTensor().requires_grad()) {
      reentry->made_.insert(output.unsafeToTensorImpl());
    }
  };
  for (const c10::IValue& output : operation.outputs()) {
    if (output.isTensorList()) {
      std::ranges::for_each(output.toListRef(), note);
    } else {
      note(output);
    }
  }
}

void Reentry::backward(const edge_list& roots, const variable_list& gradients, bool retain_graph,
                       bool create_graph, const edge_list& chosen) {
  ++depth_;
  const auto leave = c10::make_scope_exit([this] { --depth_; });
  if (create_graph || !chosen.empty()) {
    backward_locally(roots, gradients, retain_graph, create_graph,
                     chosen.empty() ? ends_of(roots) : chosen);
  } else {
    run_nested_({roots, gradients, this}, retain_graph);
  }
  if (depth_ == 1) {
    show_gradients_of_lookalikes();
  }
}

// A context's pass can neither create a graph nor leave nodes out, so this does what
// torch::autograd::grad does, and then gives each leaf its gradient.
void Reentry::backward_locally(const edge_list& roots, const variable_list& gradients,
                               bool retain_graph, bool create_graph, const edge_list& targets) {
  const variable_list found = torch::autograd::Engine::get_default_engine().execute(
      roots, gradients, retain_graph, create_graph, /*accumulate_grad=*/false, targets);
  const c10::AutoGradMode mode(create_graph);
  std::unordered_set<const Node*> seen;
  for (size_t i = 0; i < targets.size(); ++i) {
    auto* const leaf = dynamic_cast<AccumulateGrad*>(targets[i].function.get());
    if (leaf != nullptr && found[i].defined() && seen.insert(leaf).second) {
      accumulate(*leaf, found[i]);
      for (const auto& hook : leaf->post_hooks()) {
        (*hook)({}, {found[i]});
      }
    }
  }
}

void Reentry::accumulate(Node& accumulator, at::Tensor gradient) {
  const at::Tensor& leaf = dynamic_cast<AccumulateGrad&>(accumulator).variable;
  const c10::TensorImpl* const key = leaf.unsafeGetTensorImpl();
  if (made_.contains(key)) {
    if (depth_ == 1) {
      stand_ins_.emplace(key, leaf);
    }
    variable_list inputs(1);  // A braced list would keep a handle, and so cost a copy.
    inputs[0] = std::move(gradient);
    accumulator(std::move(inputs));
    return;
  }
  const edge_list& inputs = node_.next_edges();
  const auto is_leaf = [&](const Edge& input) { return input.function.get() == &accumulator; };
  const auto is_alike = [&](const Edge& input) { return has_shape_of(leaf, input); };
  if (std::ranges::none_of(inputs, is_leaf) && std::ranges::any_of(inputs, is_alike)) {
    Lookalike& lookalike = lookalikes_[key];
    lookalike.leaf = leaf;
    // The function may change what it finds in grad(), and other nodes may share this gradient.
    lookalike.gradient = lookalike.gradient.defined() ? add_gradients(lookalike.gradient, gradient)
                                                      : gradient.clone();
  }
  tape_.accumulate(leaf, gradient.requires_grad() ? gradient.detach() : std::move(gradient));
}

void Reentry::show_gradients_of_lookalikes() {
  if (lookalikes_.empty()) {
    return;
  }
  edge_list lacking = node_.next_edges();
  for (const auto& entry : stand_ins_) {
    const auto input = std::ranges::find_if(
        lacking, [&](const Edge& edge) { return has_shape_of(entry.second, edge); });
    if (input != lacking.end()) {
      lacking.erase(input);
    }
  }
  for (auto& entry : lookalikes_) {
    auto& [leaf, gradient, hidden] = entry.second;
    const auto is_alike = [&](const Edge& input) { return has_shape_of(entry.second.leaf, input); };
    if (!hidden && std::ranges::any_of(lacking, is_alike)) {
      ShownLeaves& shown = ShownLeaves::instance();
      const std::scoped_lock lock(shown.mutex);
      // A leaf that another run has reached too is a weight, whose grad() nobody is about to read.
      if (shown.leaves.insert(entry.first).second) {
        hidden = leaf.grad();
      }
    }
    if (hidden) {
      leaf.mutable_grad() = gradient;
    }
  }
}

}  // namespace tensorcall::detail
