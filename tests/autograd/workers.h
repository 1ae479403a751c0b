// What the workers of the autograd tests serve.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/rpc/rpc.h>

#include "autograd/tensors.h"
#include "support/probes.h"

namespace tensorcall::test {

using autograd::Context;
using autograd::ContextId;

bool no_contexts_left(LocalCluster& workers);

/// A leaf that each process has: {2, 3}.
const Tensor& weight();

Tensor product(Tensor a, Tensor b);
Tensor weigh(Tensor x);
Tensor weigh_in_checkpoint(Tensor x);
Tensor weight_squared();
/// Weighs `x` on this worker and then on each of the route's, in nested calls.
Tensor relay(Tensor x, std::vector<int> route);
Future<Tensor> relay_by_continuation(Tensor x, int next);
Future<Tensor> relay_by_coroutine(Tensor x, int next);
Tensor weigh_referenced(RRef<Tensor> x);
RRef<Tensor> make_leaf(std::vector<double> numbers);
/// Twice `x`. Its backward step throws a std::out_of_range.
Tensor booby_trap(Tensor x);
/// Twice `x`. Its backward step waits at the gate on worker0.
Tensor gated(Tensor x, Gate gate);
/// `sin(x)`, counting the runs of its hook in `hook_runs`.
Tensor counted_sine(Tensor x);
Tensor look_up(RRef<Tensor> table, Tensor rows);
Tensor sparse_sum(Tensor x);
void step_weight();

struct Bundle {
  Tensor plain;
  std::vector<Tensor> list;
  std::map<std::string, std::optional<Tensor>> named;
};
/// Doubles each tensor.
Bundle double_all(Bundle bundle);

struct Seen {
  std::optional<ContextId> context;
  bool grad_enabled = false;
  bool requires_grad = false;
  bool has_graph = false;
};
Seen observe(Tensor x);
Tensor weight_gradient(ContextId context);
Tensor weight_gradient_on(int worker, const Context& context);
Tensor referenced_gradient(ContextId context, RRef<Tensor> leaf);
bool weight_has_grad_field();
size_t count_gradients(ContextId context);
size_t count_contexts();
int hook_runs();
ContextId open_and_close();
/// Runs a pass from the sum of `x`, in the caller's context.
void backward_here(Tensor x);

/// Waits at the gate, and then does `relay`.
Tensor relay_late(Gate gate, Tensor x, std::vector<int> route);

void serve_autograd(Setup& worker);
/// Four processes, of which this is worker0.
ProcessCluster& four_workers();

}  // namespace tensorcall::test
