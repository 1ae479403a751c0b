#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/grad_layout_contract.h>

#include <tensorcall/autograd/tape.h>
#include <tensorcall/wire/exclusive.h>
#include <tensorcall/wire/reader.h>
#include <tensorcall/wire/tensor_codec.h>

namespace tensorcall::detail {
namespace {

using torch::autograd::Edge;

/// Gathers edges for a ReceiveNode to point at. It lies behind one, so it is never reached.
class EarlierSends final : public torch::autograd::Node {
 public:
  explicit EarlierSends(torch::autograd::edge_list edges) : Node(0, std::move(edges)) {
    add_input_metadata(undefined_input());
  }

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& /*gradients*/) override {
    return torch::autograd::variable_list(num_outputs());
  }
};

/// A computed tensor that arrived outside a context lies over a leaf that its codec made, so that
/// it can be changed in place. Returns that leaf, or else the tensor itself.
at::Tensor leaf_behind(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.retains_grad() || tensor.is_view() ||
      tensor.grad_fn()->num_outputs() != 1) {
    return tensor;
  }
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(
      tensor.grad_fn()->next_edge(0).function.get());
  const std::string step =
      tensor.layout() == at::kStrided ? "UnsafeViewBackward0" : "CloneBackward0";
  return accumulator != nullptr && tensor.grad_fn()->name() == step ? accumulator->variable
                                                                    : tensor;
}

/// The gradient in memory of its own, laid out like the leaf as optimizers expect.
at::Tensor owned_gradient(const at::Tensor& gradient, const at::Tensor& leaf) {
  namespace utils = torch::autograd::utils;
  if (gradient.layout() != at::kStrided || leaf.layout() != at::kStrided || leaf.is_nested()) {
    return gradient.clone();
  }
  return is_exclusive(gradient) && utils::obeys_layout_contract(gradient, leaf)
             ? gradient.detach()
             : utils::clone_obey_contract(gradient, leaf);
}

}  // namespace

at::Tensor add_gradients(at::Tensor total, at::Tensor part) {
  if (!total.defined() || !part.defined()) {
    return total.defined() ? std::move(total) : std::move(part);
  }
  if (total.layout() != at::kStrided) {
    std::swap(total, part);  // libtorch adds sparse to dense, and not the other way round.
  }
  // On a device, another stream may have yet to read what no handle refers to any more.
  return total.is_cpu() && is_exclusive(total) ? total.add_(part) : total.add(part);
}

uint64_t Tape::record(const std::vector<at::Tensor>& sent) {
  torch::autograd::edge_list edges;
  edges.reserve(sent.size() + 1);
  for (const at::Tensor& tensor : sent) {
    edges.push_back(torch::autograd::impl::gradient_edge(tensor));
  }
  const std::scoped_lock lock(sends_mutex_);
  const uint64_t first = sends_.size();
  sends_.insert(sends_.end(), edges.begin(), edges.end());
  edges.push_back(std::move(all_sends_));
  all_sends_ = {make_node<EarlierSends>(std::move(edges)), 0};
  heights_.resize(sends_.size(), all_sends_.function->topological_nr());
  return first;
}

Edge Tape::edge_of(uint64_t index) const {
  const std::scoped_lock lock(sends_mutex_);
  if (index >= sends_.size()) {
    Reader::fail("it names a tensor that was never sent");
  }
  return sends_[index];
}

uint64_t Tape::send_count() const {
  const std::scoped_lock lock(sends_mutex_);
  return sends_.size();
}

uint64_t Tape::height_above(uint64_t count) const {
  const std::scoped_lock lock(sends_mutex_);
  return count == 0 ? 0 : heights_.at(count - 1);
}

void Tape::adopt(const std::shared_ptr<Tape>& tape, at::Tensor& received, Send send) {
  if (received.is_inference()) {
    // The call was recorded, whatever the mode of the thread that happens to decode its reply.
    const c10::InferenceMode off(false);
    received = received.clone();
  }
  Edge earlier_sends;
  if (tape) {
    const std::scoped_lock lock(tape->sends_mutex_);
    earlier_sends = tape->all_sends_;
  }
  torch::autograd::create_gradient_edge(
      received, make_node<ReceiveNode>(tape, send, std::move(earlier_sends)));
}

void Tape::keep(const at::Tensor& leaf, at::Tensor gradient) {
  Fence fence = Fence::after(gradient);
  gradients_[leaf.unsafeGetTensorImpl()] = {{leaf, std::move(gradient)}, std::move(fence)};
}

const autograd::LeafGradient& Tape::read(const Entry& entry) {
  entry.fence.wait();
  return entry.value;
}

void Tape::accumulate(const at::Tensor& leaf, at::Tensor gradient) {
  const std::scoped_lock lock(gradients_mutex_);
  const auto found = gradients_.find(leaf.unsafeGetTensorImpl());
  if (found == gradients_.end()) {
    keep(leaf, owned_gradient(gradient, leaf));
  } else if (const at::Tensor& total = read(found->second).gradient;
             total.is_cpu() && is_exclusive(total)) {
    total.add_(gradient);  // No reader holds the earlier sum.
  } else {
    keep(leaf, add_gradients(total, std::move(gradient)));
  }
}

at::Tensor Tape::take(const at::Tensor& leaf) {
  const std::scoped_lock lock(gradients_mutex_);
  const auto entry = gradients_.extract(leaf.unsafeGetTensorImpl());
  return entry ? read(entry.mapped()).gradient : at::Tensor();
}

void Tape::replace(const at::Tensor& leaf, at::Tensor gradient) {
  note_backward();
  const std::scoped_lock lock(gradients_mutex_);
  if (gradient.defined()) {
    keep(leaf, std::move(gradient));
  } else {
    gradients_.erase(leaf.unsafeGetTensorImpl());
  }
}

at::Tensor Tape::gradient(const at::Tensor& tensor) const {
  const at::Tensor leaf = leaf_behind(tensor);
  const std::scoped_lock lock(gradients_mutex_);
  const auto found = gradients_.find(leaf.unsafeGetTensorImpl());
  return found == gradients_.end() ? at::Tensor() : read(found->second).gradient;
}

std::vector<autograd::LeafGradient> Tape::gradients() const {
  const std::scoped_lock lock(gradients_mutex_);
  std::vector<autograd::LeafGradient> all;
  all.reserve(gradients_.size());
  for (const auto& [key, entry] : gradients_) {
    all.push_back(read(entry));
  }
  return all;
}

BackwardTraces Tape::traces() const {
  const std::scoped_lock lock(gradients_mutex_);
  BackwardTraces traces{.has_run = has_seen_backward_ || !gradients_.empty()};
  for (const auto& [key, entry] : gradients_) {
    traces.ended_at_result |= entry.value.leaf.name() == kUnrecordedResult;
    traces.ended_at_copy |= entry.value.leaf.name() == kUnrecordedCopy;
  }
  return traces;
}

}  // namespace tensorcall::detail
