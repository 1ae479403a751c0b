// Random programs, each run across four workers and then on one thread alone.

#include <array>
#include <random>

#include <tensorcall/autograd/autograd.h>

#include "autograd/tensors.h"
#include "simulation/simulated_cluster.h"
#include "support/checks.h"

namespace tensorcall::test {
namespace {

using autograd::Context;
using autograd::ContextId;

constexpr int kWorkers = 4;
constexpr int kGraphs = 600;

/// A value that stays where it was made: behind a reference, or in one process simply itself.
struct Kept {
  RRef<Tensor> ref;
  Tensor value;
};

/// A piece of a program. Its seed decides all that it does.
struct Block {
  uint64_t seed = 0;
  int worker = 0;
  int calls_below = 0;
  bool distributed = false;
  std::vector<Tensor> tensors = {};
  std::vector<Kept> kept = {};
};

const std::array<Tensor, 2>& parameters_of(int worker) {
  static const auto table = [] {
    std::array<std::array<Tensor, 2>, kWorkers> all;
    for (int rank = 0; rank < kWorkers; ++rank) {
      all.at(rank) = {leaf({0.3 + rank, -0.7}), leaf({0.9, 0.2 * rank - 0.5})};
    }
    return all;
  }();
  return table.at(worker);
}

std::vector<Tensor> parameter_gradients(ContextId context) {
  const auto& [first, second] = parameters_of(get_worker_info().rank);
  return {autograd::gradient(context, first), autograd::gradient(context, second)};
}

/// Its input gets an undefined gradient.
struct Sever : torch::autograd::Function<Sever> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x.clone();
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* /*context*/,
                                      const std::vector<Tensor>& /*gradients*/) {
    return {Tensor()};
  }
};

std::vector<Tensor> run_block(Block block);

Tensor run_block_to_one(Block block) {
  return run_block(std::move(block)).front();
}

std::vector<Tensor> copies_of(std::vector<Tensor> tensors) {
  for (Tensor& tensor : tensors) {
    tensor = tensor.clone();
  }
  return tensors;
}

class Interpreter {
 public:
  explicit Interpreter(Block block) : block_(std::move(block)), random_(block_.seed) {
    for (const Tensor& argument : std::exchange(block_.tensors, {})) {
      add_new(argument);
    }
    for (const Tensor& parameter : parameters_of(block_.worker)) {
      block_.tensors.push_back(parameter);
    }
  }

  std::vector<Tensor> run() {
    for (size_t steps = 3 + below(6); steps > 0; --steps) {
      if (block_.calls_below > 0 && below(5) < 2) {
        call();
      } else {
        compute();
      }
    }
    std::vector<Tensor> results{block_.tensors.back() + pick()};
    for (size_t more = below(3); more > 0; --more) {
      results.push_back(pick());
    }
    return results;
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }

  /// Any earlier value, which makes skip connections and leaves some unused. Late ones are
  /// likelier.
  Tensor pick() {
    const size_t count = block_.tensors.size();
    return block_.tensors[std::max({below(count), below(count)})];
  }

  void add_new(const Tensor& tensor) {
    if (below(4) == 0 && tensor.requires_grad()) {
      // Not linear, so running it twice or on a part of the gradient shows.
      tensor.register_hook([](const Tensor& g) { return g.defined() ? g + g.sin() / 2 : g; });
    }
    block_.tensors.push_back(tensor);
  }

  void compute() {
    const Tensor a = pick();
    const Tensor b = pick();
    const size_t choice = below(12);
    if (choice < 4 && !block_.kept.empty()) {
      const Kept& kept = block_.kept[below(block_.kept.size())];
      add_new(a + (block_.distributed ? kept.ref.to_here() : kept.value).sin());
    } else if (choice < 7) {
      add_new((a * b).sin());
    } else if (choice < 9) {
      add_new(a + b.tanh());
    } else if (choice == 9) {
      add_new(a.flip(0) * b[0].cos());
    } else {
      add_new(choice == 10 ? a.detach() : Sever::apply(a));
    }
  }

  void call() {
    const Tensor changed_later = pick() + pick();
    Block callee{random_(),          static_cast<int>(below(kWorkers)), block_.calls_below - 1,
                 block_.distributed, {changed_later, pick(), pick()},   block_.kept};
    if (!block_.distributed) {
      callee.tensors = copies_of(callee.tensors);
    }
    const size_t form = below(3);
    if (form == 0) {
      block_.kept.push_back(block_.distributed
                                ? Kept{remote<&run_block_to_one>(callee.worker, callee), {}}
                                : Kept{{}, run_block_to_one(callee)});
    }
    std::vector<Tensor> results = form == 0 ? std::vector<Tensor>() : results_of(callee, form == 1);
    if (below(2) == 0) {
      add_new(changed_later.mul_(-1.5).add_(pick()));
    }
    for (Tensor& result : results) {
      add_new(below(4) == 0 ? result.mul_(0.5) : result);
    }
  }

  static std::vector<Tensor> results_of(const Block& callee, bool blocking) {
    if (!callee.distributed) {
      return copies_of(run_block(callee));
    }
    return blocking ? rpc_sync<&run_block>(callee.worker, callee)
                    : rpc_async<&run_block>(callee.worker, callee).get();
  }

  Block block_;
  std::mt19937_64 random_;
};

std::vector<Tensor> run_block(Block block) {
  return Interpreter(std::move(block)).run();
}

Tensor loss_of(uint64_t seed, bool distributed) {
  const Tensor results = torch::stack(run_block({seed, 0, 3, distributed}));
  return (results + parameters_of(0)[0]).sin().sum();
}

}  // namespace

TEST_CASE("Random graphs over four workers give one process's gradients",
          "[backward][contexts][custom_backward]") {
  SimulatedCluster workers(kWorkers, [](Setup& worker) {
    worker.registry.add<&run_block, &run_block_to_one, &parameter_gradients>();
  });
  int remote_gradients = 0;
  for (uint64_t seed = 1; seed <= kGraphs; ++seed) {
    CAPTURE(seed);
    const Tensor expected_loss = loss_of(seed, false);
    expected_loss.backward();

    const Context context;
    const Tensor loss = loss_of(seed, true);
    REQUIRE(same(loss, expected_loss));
    context.backward({loss});
    for (int worker = 0; worker < kWorkers; ++worker) {
      const std::vector<Tensor> actual = rpc_sync<&parameter_gradients>(worker, context.id());
      for (size_t i = 0; i < actual.size(); ++i) {
        CAPTURE(worker, i);
        const Tensor expected = std::exchange(parameters_of(worker).at(i).mutable_grad(), {});
        REQUIRE((expected.defined() ? same(actual[i], expected) : !actual[i].defined()));
        remote_gradients += static_cast<int>(worker != 0 && expected.defined());
      }
    }
  }
  // The graphs do reach other workers' leaves.
  CHECK(remote_gradients > 2 * kGraphs);
  for (int worker = 0; worker < kWorkers; ++worker) {
    CHECK(eventually([&] { return workers[worker].stats().autograd_contexts == 0; }));
  }
}

}  // namespace tensorcall::test
