// DistributedDataParallel under distributed backward. Workers 0 and 1 train, and 2 only serves.

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/train/optimizer.h>

#include "autograd/checkpoint.h"
#include "data_parallel/replicas.h"

namespace tensorcall::test {
namespace {

constexpr int kServer = 2;

const at::Tensor& served_weight() {
  static const at::Tensor weight = seeded({4, 4}, 5).requires_grad_();
  return weight;
}

at::Tensor served_layer(const at::Tensor& input) {
  return input.matmul(served_weight()).tanh();
}

at::Tensor served_gradient(autograd::ContextId context) {
  return autograd::gradient(context, served_weight());
}

/// What `through_replica` runs, by rank.
std::array<const DistributedDataParallel<torch::nn::Sequential>*, 2> hosted_replicas;

at::Tensor through_replica(const at::Tensor& input) {
  return hosted_replicas.at(get_worker_info().rank)->forward(input);
}

/// A replicated model with a call in the middle.
struct Sandwich : torch::nn::Module {
  at::Tensor forward(const at::Tensor& rows, const std::function<at::Tensor(at::Tensor)>& middle) {
    return lookup->head(middle(lookup->table(rows)));
  }

  std::shared_ptr<Lookup> lookup = register_module("lookup", std::make_shared<Lookup>());
};

void on_trainers(const std::function<void(int rank, Agent&, const Group&)>& work) {
  LocalCluster workers(3, [](Setup& worker) {
    worker.registry.add<&served_layer, &served_gradient, &through_replica>();
  });
  on_ranks(2, [&](int rank, const Group& group) { work(rank, workers[rank], group); });
}

Tensors gradients_in(const autograd::Context& context, Tensors leaves) {
  for (at::Tensor& leaf : leaves) {
    expect(!leaf.grad().defined(), "the pass wrote to grad()");
    leaf = autograd::gradient(context.id(), leaf);
  }
  return leaves;
}

TEST_CASE(
    "A context holds the average for replicated layers, and its own for plain and remote ones",
    "[data_parallel]") {
  const DataParallelOptions options = GENERATE(DataParallelOptions(), kTinyBuckets);
  CHECK_NOTHROW(on_trainers([&](int rank, Agent& agent, const Group& group) {
    const DistributedDataParallel ddp(with_seed(std::make_shared<Sandwich>(), rank), group,
                                      options);
    auto plain = with_seed(torch::nn::Linear(2, 3), 7);
    const auto alone = with_seed(std::make_shared<Sandwich>(), 0);
    const auto local_loss = [&](int of) {
      return loss_of(plain(alone->forward(rows_of(of), served_layer)));
    };
    const Tensors averages =
        torch::autograd::grad({(local_loss(0) + local_loss(1)) / 2}, alone->parameters());
    const Tensors own = torch::autograd::grad({local_loss(rank)}, {plain->weight, served_weight()});

    for (int step = 0; step < 2; ++step) {
      const autograd::Context context(agent);
      const auto call = [&](const at::Tensor& x) {
        return agent.rpc_sync<&served_layer>(kServer, x);
      };
      context.backward({loss_of(plain(ddp(rows_of(rank), call)))});

      const Tensors replicated = gradients_in(context, ddp.parameters());
      expect(replicated[0].is_sparse(), "the table's gradient is dense");
      expect_close(replicated, averages);
      expect_close({autograd::gradient(context.id(), plain->weight),
                    agent.rpc_sync<&served_gradient>(kServer, context.id())},
                   own);
    }
  }));
}

TEST_CASE("Replicas behind calls average the gradients of their callers' contexts",
          "[data_parallel]") {
  CHECK_NOTHROW(on_trainers([](int rank, Agent& agent, const Group& group) {
    const DistributedDataParallel ddp(make_network(rank), group, kTinyBuckets);
    hosted_replicas.at(rank) = &ddp;
    group->barrier()->wait();

    const autograd::Context context(agent);
    context.backward({loss_of(agent.rpc_sync<&through_replica>(1 - rank, batch_of(rank)))});
    const std::vector ids{at::zeros({2}, at::kLong)};
    ids[0][rank] = static_cast<int64_t>(context.id());
    std::vector summed = ids;
    group->allreduce(summed)->wait();

    Tensors found;
    for (const at::Tensor& parameter : ddp.parameters()) {
      found.push_back(autograd::gradient(ids[0][1 - rank].item<int64_t>(), parameter));
    }
    expect_close(found, joined_gradients(0));
    group->barrier()->wait();
  }));
}

TEST_CASE("Uneven trainers get in a context the gradients that ordinary backward gives",
          "[uneven_inputs][data_parallel]") {
  CHECK_NOTHROW(on_trainers([](int rank, Agent& agent, const Group& group) {
    const auto make = [&] {
      return DistributedDataParallel(with_seed(std::make_shared<Lookup>(), rank), group);
    };
    // Each step adds up two batches.
    const auto step = [&](const auto& ddp, const auto& backward) {
      {
        const NoSyncGuard accumulate = ddp.no_sync();
        backward(loss_of(ddp(rows_of(rank + 2))));
      }
      backward(loss_of(ddp(rows_of(rank))));
    };
    std::vector<Tensors> ordinary(1 + 2 * rank);
    const auto first = make();
    for (Tensors& gradients : ordinary) {
      first->zero_grad();
      step(first, [](const at::Tensor& loss) { loss.backward(); });
      gradients = gradients_of(first.module());
    }
    first.join();

    const auto second = make();
    for (const Tensors& gradients : ordinary) {
      const autograd::Context context(agent);
      step(second, [&](const at::Tensor& loss) { context.backward({loss}); });
      expect_close(gradients_in(context, second.parameters()), gradients);
    }
    second.join();
  }));
}

/// Every layer is recomputed: one in a nested checkpoint, and one twice.
struct AllRecomputed : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) {
    const Segment inner = [this](const at::Tensor& x) { return second(x).tanh(); };
    const Segment outer = [this, inner](const at::Tensor& x) {
      return checkpoint(first(x), inner);
    };
    return checkpoint(checkpoint(input.clone().requires_grad_(), outer), inner);
  }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(4, 4));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(4, 4));
};

TEST_CASE("A context holds the average for checkpointed layers", "[data_parallel]") {
  const DataParallelOptions options = GENERATE(DataParallelOptions(), kTinyBuckets);
  const bool bypasses_wrapper = GENERATE(false, true);
  CHECK_NOTHROW(on_trainers([&](int rank, Agent& agent, const Group& group) {
    const DistributedDataParallel ddp(with_seed(std::make_shared<AllRecomputed>(), rank), group,
                                      options);
    const auto alone = with_seed(std::make_shared<AllRecomputed>(), 0);
    loss_of(alone->forward(at::cat({batch_of(0), batch_of(1)}))).backward();
    for (int step = 0; step < 2; ++step) {
      const autograd::Context context(agent);
      context.backward(
          {loss_of(bypasses_wrapper ? ddp->forward(batch_of(rank)) : ddp(batch_of(rank)))});
      expect_close(gradients_in(context, ddp.parameters()), gradients_of(*alone));
    }
  }));
}

TEST_CASE("In a context, join() lets a DistributedOptimizer keep its momentum in step",
          "[uneven_inputs]") {
  CHECK_NOTHROW(on_trainers([](int rank, Agent& agent, const Group& group) {
    const DistributedDataParallel ddp(make_network(rank), group);
    torch::nn::Sequential alone = make_network(0);
    const auto settings = torch::optim::SGDOptions(0.1).momentum(0.9);
    std::vector<RRef<at::Tensor>> references;
    for (const at::Tensor& parameter : ddp.parameters()) {
      references.push_back(agent.make_rref(parameter));
    }
    DistributedOptimizer optimizer(references, settings);
    torch::optim::SGD own_optimizer(alone->parameters(), settings);

    for (int epoch = 0; epoch < 2; ++epoch) {
      for (int step = 0; step < 2 + rank; ++step) {
        const autograd::Context context(agent);
        context.backward({loss_of(ddp(batch_of(rank, step)))});
        optimizer.step(context);
      }
      const autograd::Context context(agent);
      ddp.join([&] { optimizer.step(context); });

      for (int step = 0; step < 3; ++step) {
        own_optimizer.zero_grad();
        for (int of = step < 2 ? 0 : 1; of < 2; ++of) {
          (loss_of(alone->forward(batch_of(of, step))) / 2).backward();
        }
        own_optimizer.step();
      }
    }
    expect_close(ddp.parameters(), alone->parameters());
  }));
}

TEST_CASE("A replica that has gone fails a context's backward with its cause", "[replica_errors]") {
  LocalCluster worker(1);
  const FreePort port;
  auto leaver = std::async(std::launch::async, [&] {
    DistributedDataParallel(make_network(1), join_group(1, 2, port.init_method()));
  });
  const DistributedDataParallel ddp(make_network(0), join_group(0, 2, port.init_method()));
  leaver.get();
  const autograd::Context context(worker[0]);
  CHECK_FAILS(context.backward({loss_of(ddp(batch_of(0)))}), PeerLostError, "lost rank 1");
}

}  // namespace
}  // namespace tensorcall::test
