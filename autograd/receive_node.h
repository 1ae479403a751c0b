#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include <tensorcall/autograd/libtorch_versions.h>
#include <tensorcall/base/error.h>
#include <tensorcall/wire/message.h>

namespace tensorcall::detail {

class Tape;

/// A tensor that was sent in a context: its sender, and its place on the sender's tape.
struct Send {
  Rank origin = 0;
  uint64_t index = 0;
  /// The sender had the tensor on this device, and so wants its gradient there.
  c10::Device device = c10::kCPU;
};

/// The `grad_fn` of a tensor that arrived in a context. A distributed pass goes on from here at the
/// sender. libtorch's own engine cannot, and gets an error.
///
/// That engine skips a node that does not lead to the inputs it was asked about, which would make
/// `torch::autograd::grad` drop the remote part of a gradient without a word. So this node has an
/// edge to all that its worker had sent before, on any of which it may depend.
class ReceiveNode final : public torch::autograd::Node {
 public:
  ReceiveNode(std::weak_ptr<const Tape> tape, Send send, torch::autograd::Edge earlier_sends)
      // The highest number runs first, so the sender starts as early as it can.
      : Node(UINT64_MAX, {std::move(earlier_sends)}), tape_(std::move(tape)), send_(send) {}

  const Send& send() const { return send_; }
  bool belongs_to(const Tape& tape) const { return tape_.lock().get() == &tape; }
  std::string name() const override { return "tensorcall::Receive"; }

  [[noreturn]] static void refuse_local_backward() {
    throw UsageError(
        "Tensor::backward() and torch::autograd::grad() cannot go through a tensor that a remote "
        "call delivered in an autograd context. Use the context's backward(), or detach() the "
        "tensor. Second derivatives across workers are not supported");
  }

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& /*gradients*/) override {
    refuse_local_backward();
  }

  const std::weak_ptr<const Tape> tape_;
  const Send send_;
};

}  // namespace tensorcall::detail
