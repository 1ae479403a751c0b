#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include <ATen/record_function.h>

#include <tensorcall/autograd/engine.h>
#include <tensorcall/autograd/tape.h>

namespace tensorcall::detail {

class Countdown;
class Reentry;

/// Where a pass starts, and with which gradients.
struct Roots {
  /// Gives each of these scalars a gradient of one.
  static Roots of(const std::vector<at::Tensor>& scalars);

  std::vector<torch::autograd::Edge> edges;
  std::vector<at::Tensor> gradients;
  /// If a node started the pass by calling libtorch's `backward()`, this is that node's run. It
  /// takes the gradients of this worker's leaves.
  Reentry* reentry = nullptr;
};

/// Runs a whole pass in the context of the one that is under way.
using NestedPass = std::function<void(Roots, bool retain_graph)>;

/// One run of a node in a context's pass, during which a custom function or a hook may call
/// libtorch's `backward()`, as activation checkpointing does. Such a call becomes a pass of the
/// context, and all that it nests belongs to this same run.
///
/// That pass meets two kinds of leaves. A weight's gradient belongs in the context. But the
/// function also makes *stand-ins* for its inputs, and reads their `grad()` when `backward()`
/// returns. A leaf that an operator made during the run is a stand-in. An older one is taken for a
/// weight, and its gradient goes to the context. If an input is left with no stand-in, the function
/// may have made one in its forward step, so the older leaves of that shape show their gradient in
/// `grad()` too, until the run ends.
///
/// One thread at a time may use it.
class Reentry final : public BackwardInterceptor {
 public:
  /// While this lives, `backward()` on this thread goes to `reentry`.
  class Guard {
   public:
    /// `node` is about to run: the reentry's own, or one in a pass that it started.
    Guard(Reentry& reentry, torch::autograd::Node& node);
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard();

   private:
    BackwardInterceptor* outer_;
    std::optional<at::CallbackHandle> observer_;
  };

  Reentry(Countdown& countdown, Tape& tape, const torch::autograd::Node& node,
          const NestedPass& run_nested)
      : countdown_(countdown), tape_(tape), node_(node), run_nested_(run_nested) {}
  Reentry(const Reentry&) = delete;
  Reentry& operator=(const Reentry&) = delete;
  ~Reentry() override;

  /// Returns null unless this thread is running a node, or a hook, of a context's pass.
  static Reentry* running() { return static_cast<Reentry*>(current()); }
  /// Returns that of the pass which is running the node, and not of one that the node started.
  Countdown& countdown() const { return countdown_; }

  void backward(const torch::autograd::edge_list& roots, const std::vector<at::Tensor>& gradients,
                bool retain_graph, bool create_graph,
                const torch::autograd::edge_list& chosen) override;
  /// Takes the gradient that such a pass has brought to a leaf's accumulator.
  void accumulate(torch::autograd::Node& accumulator, at::Tensor gradient);

 private:
  /// An older leaf that has the shape of one of the node's inputs.
  struct Lookalike {
    at::Tensor leaf;
    at::Tensor gradient;
    /// This is what `grad()` held before it showed `gradient`, and is empty until then.
    std::optional<at::Tensor> hidden;
  };

  static void note_outputs(const at::RecordFunction& operation, at::ObserverContext* unused);
  void backward_locally(const torch::autograd::edge_list& roots,
                        const std::vector<at::Tensor>& gradients, bool retain_graph,
                        bool create_graph, const torch::autograd::edge_list& targets);
  void show_gradients_of_lookalikes();

  Countdown& countdown_;
  Tape& tape_;
  const torch::autograd::Node& node_;
  const NestedPass& run_nested_;
  /// This many calls of `backward` are under way.
  int depth_ = 0;
  /// The tensors that operators have made. Some have been freed since.
  std::unordered_set<const c10::TensorImpl*> made_;
  /// These got a gradient from the node's own `backward()`, and not from a nested one.
  std::unordered_map<const c10::TensorImpl*, at::Tensor> stand_ins_;
  std::unordered_map<const c10::TensorImpl*, Lookalike> lookalikes_;
};

}  // namespace tensorcall::detail
