#include <ATen/ops/_unsafe_view.h>

#include <tensorcall/autograd/contexts.h>
#include <tensorcall/train/pipeline/graph_cut.h>

namespace tensorcall::detail {

void GraphOutputs::detach(MicroBatch& batch) {
  for (at::Tensor* tensor : tensors_of(batch)) {
    if (tensor->defined() && tensor->requires_grad()) {
      edges_.push_back(torch::autograd::impl::gradient_edge(*tensor));
      *tensor = tensor->detach().requires_grad_();
    }
  }
}

void GraphOutputs::backward(CutGradients gradients) const {
  if (gradients.size() != edges_.size()) {
    throw ProtocolError("a pipeline stage returned the wrong number of gradients");
  }
  Roots roots;
  for (size_t i = 0; i < edges_.size(); ++i) {
    if (const at::Tensor gradient = std::move(gradients[i].tensor); gradient.defined()) {
      const auto& [node, input] = edges_[i];
      roots.edges.push_back(edges_[i]);
      roots.gradients.push_back(gradient.to(node->input_metadata(input).device()));
    }
  }
  const auto agent = scope_agent();
  const uint64_t context = current_scope().context;
  if (roots.edges.empty()) {
    agent->contexts().tape_of(context)->note_backward();
    return;
  }
  // Autocast is for the forward pass alone. Each backward operation has the dtype of its forward.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  agent->contexts().run_pass(context, std::move(roots), /*retain_graph=*/false,
                             agent->rpc_timeout());
}

void GraphInputs::attach(MicroBatch& batch) {
  for (at::Tensor* tensor : tensors_of(batch)) {
    if (tensor->defined() && tensor->requires_grad()) {
      const at::Tensor& leaf = leaves_.emplace_back(tensor->detach().requires_grad_());
      // Autograd does not count an unsafe view as a view, so it is a computed tensor without a
      // copy.
      *tensor =
          leaf.layout() == c10::kStrided ? at::_unsafe_view(leaf, leaf.sizes()) : leaf.clone();
    }
  }
}

CutGradients GraphInputs::take_gradients() const {
  const auto tape = scope_agent()->contexts().tape_of(current_scope().context);
  CutGradients gradients;
  gradients.reserve(leaves_.size());
  for (const at::Tensor& leaf : leaves_) {
    gradients.push_back({tape->take(leaf)});
  }
  return gradients;
}

}  // namespace tensorcall::detail
