#include "autograd/workers.h"

#include <atomic>
#include <stdexcept>

#include "autograd/checkpoint.h"

namespace tensorcall::test {
namespace {

std::atomic<int> sine_hook_runs = 0;

}  // namespace

bool no_contexts_left(LocalCluster& workers) {
  return eventually([&] {
    size_t open = 0;
    for (int rank = 0; rank < workers.size(); ++rank) {
      open += workers[rank].stats().autograd_contexts;
    }
    return open == 0;
  });
}

const Tensor& weight() {
  static const Tensor instance = leaf({2, 3});
  return instance;
}

Tensor product(Tensor a, Tensor b) {
  return a * b;
}

Tensor weigh(Tensor x) {
  return x * weight();
}

Tensor weigh_in_checkpoint(Tensor x) {
  return checkpoint(x, weigh);
}

Tensor weight_squared() {
  return weight().square();
}

Tensor relay(Tensor x, std::vector<int> route) {
  if (route.empty()) {
    return weigh(x);
  }
  return rpc_sync<&relay>(route[0], weigh(x), std::vector(route.begin() + 1, route.end()));
}

Future<Tensor> relay_by_continuation(Tensor x, int next) {
  return rpc_async<&weigh>(next, x).then(
      [next](Future<Tensor> first) { return rpc_async<&weigh>(next, weigh(first.get())); });
}

Future<Tensor> relay_by_coroutine(Tensor x, int next) {
  const Tensor first = co_await rpc_async<&weigh>(next, x);
  co_return co_await rpc_async<&weigh>(next, weigh(first));
}

Tensor weigh_referenced(RRef<Tensor> x) {
  return weigh(x.is_owner() ? x.local_value() : x.to_here());
}

RRef<Tensor> make_leaf(std::vector<double> numbers) {
  return make_rref(leaf(numbers));
}

Tensor booby_trap(Tensor x) {
  Tensor y = x * 2;
  y.register_hook([](const Tensor&) { throw std::out_of_range("the trap went off"); });
  return y;
}

Tensor gated(Tensor x, Gate gate) {
  Tensor y = x * 2;
  y.register_hook([gate](const Tensor&) { rpc_sync<&occupy>(0, gate); });
  return y;
}

Tensor counted_sine(Tensor x) {
  Tensor y = x.sin();
  y.register_hook([](const Tensor&) { ++sine_hook_runs; });
  return y;
}

Tensor look_up(RRef<Tensor> table, Tensor rows) {
  return torch::embedding(table.to_here(), rows, -1, false, /*sparse=*/true);
}

Tensor sparse_sum(Tensor x) {
  return torch::_sparse_sum(x * 3);
}

void step_weight() {
  const torch::NoGradGuard no_grad;
  weight().add_(0);
}

Bundle double_all(Bundle bundle) {
  bundle.plain = bundle.plain * 2;
  for (Tensor& item : bundle.list) {
    item = item * 2;
  }
  for (auto& [name, item] : bundle.named) {
    item = item.value() * 2;
  }
  return bundle;
}

Seen observe(Tensor x) {
  return {autograd::current_context(), torch::GradMode::is_enabled(), x.requires_grad(),
          x.grad_fn() != nullptr};
}

Tensor weight_gradient(ContextId context) {
  return autograd::gradient(context, weight());
}

Tensor weight_gradient_on(int worker, const Context& context) {
  return rpc_sync<&weight_gradient>(worker, context.id());
}

Tensor referenced_gradient(ContextId context, RRef<Tensor> leaf) {
  return autograd::gradient(context, leaf.local_value());
}

bool weight_has_grad_field() {
  return weight().grad().defined();
}

size_t count_gradients(ContextId context) {
  return autograd::gradients(context).size();
}

size_t count_contexts() {
  return current_agent().stats().autograd_contexts;
}

int hook_runs() {
  return sine_hook_runs;
}

ContextId open_and_close() {
  return Context().id();
}

void backward_here(Tensor x) {
  autograd::backward(autograd::current_context().value(), {x.sum()});
}

Tensor relay_late(Gate gate, Tensor x, std::vector<int> route) {
  occupy(gate);
  return relay(std::move(x), std::move(route));
}

void serve_autograd(Setup& worker) {
  torch::set_num_threads(1);
  weight();
  add_probes(worker);
  worker.registry
      .add<&product, &weigh, &weigh_in_checkpoint, &weight_squared, &relay, &relay_by_continuation,
           &relay_by_coroutine, &weigh_referenced, &make_leaf, &booby_trap, &gated, &counted_sine,
           &look_up, &sparse_sum, &step_weight, &double_all, &observe, &weight_gradient,
           &referenced_gradient, &weight_has_grad_field, &count_gradients, &count_contexts,
           &hook_runs, &open_and_close, &backward_here, &relay_late>();
}

ProcessCluster& four_workers() {
  return shared_cluster(4, serve_autograd);
}

}  // namespace tensorcall::test
