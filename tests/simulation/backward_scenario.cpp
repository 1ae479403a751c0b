// Backward passes through random graphs, in several contexts at once, beside a local pass.

#include <tensorcall/autograd/autograd.h>

#include "simulation/schedule.h"

namespace tensorcall::test {
namespace backward {

/// One for each worker, which all contexts share. All values are small integers, so sums are exact
/// in any order.
std::vector<at::Tensor> weights;

enum class Way : uint8_t { Local, Call, NestedCall, Coroutine, Reference };

/// Computes `a * weight + b` from two earlier values, with the weight of `worker`.
struct Step {
  int a;
  int b;
  int worker;
  Way way;
};

enum class Ending : uint8_t { Finish, TimeOut, Throw, Abandon };

at::Tensor number(int value) {
  return at::scalar_tensor(value, at::kDouble).requires_grad_();
}

at::Tensor apply(const at::Tensor& a, const at::Tensor& b) {
  return a * weights.at(get_worker_info().rank) + b;
}

at::Tensor apply_on(int worker, const at::Tensor& a, const at::Tensor& b) {
  return rpc_sync<&apply>(worker, a, b);
}

Future<at::Tensor> apply_later_on(int worker, at::Tensor a, at::Tensor b) {
  co_return co_await rpc_async<&apply>(worker, a, b);
}

at::Tensor with_failing_step(const at::Tensor& x) {
  at::Tensor copy = x.clone();
  copy.register_hook([](const at::Tensor&) { throw std::out_of_range("the step fails"); });
  return copy;
}

at::Tensor gradient_of_weight(autograd::ContextId context) {
  return autograd::gradient(context, weights.at(get_worker_info().rank));
}

std::vector<Step> draw_graph(int rank) {
  Schedule& run = schedule();
  std::vector<Step> steps;
  for (int values = 1, last = 2 + run.below(3); values <= last; ++values) {
    const Way way =
        run.among({Way::Local, Way::Call, Way::NestedCall, Way::Coroutine, Way::Reference});
    steps.push_back(
        {run.below(values), run.below(values), way == Way::Local ? rank : run.any_rank(), way});
  }
  return steps;
}

/// The gradients of the weights and then of `x`, from libtorch's own engine.
std::vector<at::Tensor> local_gradients(const std::vector<Step>& steps, const at::Tensor& x) {
  std::vector<at::Tensor> values{x};
  for (const Step& step : steps) {
    values.push_back(values[step.a] * weights[step.worker] + values[step.b]);
  }
  std::vector<at::Tensor> leaves = weights;
  leaves.push_back(x);
  return torch::autograd::grad({values.back()}, leaves, {}, false, false, /*allow_unused=*/true);
}

at::Tensor compute(const Step& step, const at::Tensor& a, const at::Tensor& b) {
  switch (step.way) {
    case Way::Local:
      return apply(a, b);
    case Way::Call:
      return apply_on(step.worker, a, b);
    case Way::NestedCall:
      return rpc_sync<&apply_on>(schedule().any_rank(), step.worker, a, b);
    case Way::Coroutine:
      return rpc_sync<&apply_later_on>(schedule().any_rank(), step.worker, a, b);
    default:
      return remote<&apply>(step.worker, a, b).to_here();
  }
}

void check_gradient(const at::Tensor& found, const at::Tensor& expected) {
  schedule().check(
      found.defined() == expected.defined() && (!found.defined() || found.equal(expected)),
      "a leaf gets the gradient that it would get in one process");
}

void train(Agent& agent, int rank, Ending ending) {
  Schedule& run = schedule();
  const std::vector<Step> steps = draw_graph(rank);
  const at::Tensor x = number(1 + rank);
  const std::vector<at::Tensor> expected = local_gradients(steps, x);

  const autograd::Context context(agent);
  std::vector<at::Tensor> values{x};
  for (const Step& step : steps) {
    values.push_back(compute(step, values[step.a], values[step.b]));
  }
  if (ending == Ending::Abandon) {
    // The context's closing races with these calls.
    rpc_async<&apply_on>(run.any_rank(), run.any_rank(), values.back(), x);
    return;
  }
  if (ending == Ending::Throw) {
    values.push_back(rpc_sync<&with_failing_step>(run.any_rank(), values.back()));
  }
  trace("worker" + std::to_string(rank) + " starts a pass");
  context.backward({values.back()}, false, ending == Ending::TimeOut ? 1us + run.delays(4) : 0us);
  run.check(ending != Ending::Throw, "a step that throws fails its pass");

  check_gradient(autograd::gradient(context.id(), x), expected.back());
  for (int worker = 0; worker < run.size(); ++worker) {
    check_gradient(rpc_sync<&gradient_of_weight>(worker, context.id()), expected[worker]);
  }
  run.reach("a finished pass");
}

}  // namespace backward

void backward_scenario(Schedule& run) {
  using namespace backward;
  run.start([](Setup& worker) {
    weights.push_back(number(2 + worker.rank));
    worker.registry.add<&backward::apply, &apply_on, &apply_later_on, &with_failing_step,
                        &gradient_of_weight>();
  });
  run.start_faults();
  const int idle_from = 1 + run.below(2);
  const int first = run.any_rank();
  run.run_clients(1, [&](Agent& agent, int rank) {
    if ((rank + first) % run.size() >= idle_from) {
      return;
    }
    const Ending ending = run.among({Ending::Finish, Ending::Finish, Ending::Finish,
                                     Ending::TimeOut, Ending::Throw, Ending::Abandon});
    const Outcome outcome = attempt([&] { train(agent, rank, ending); });
    std::set<End> allowed{End::Value};
    if (ending == Ending::TimeOut) {
      allowed.insert(End::Timeout);
    } else if (ending == Ending::Throw && outcome.mentions("the step fails")) {
      allowed.insert(End::Thrown);
    }
    run.check_end(outcome, allowed);
  });
  run.settle();
  run.check_nothing_is_left();
  for (const at::Tensor& weight : weights) {
    run.check(!weight.grad().defined(), "a pass leaves a leaf's own gradient alone");
    run.check(weight.use_count() == 1, "a closed context keeps no graph");
  }
  run.stop();
  weights.clear();
}

}  // namespace tensorcall::test
