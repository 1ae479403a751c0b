// Replicas with different numbers of batches.

#include "data_parallel/replicas.h"

namespace tensorcall::test {
namespace {

TEST_CASE("Replicas with uneven batch counts all finish with the same model", "[uneven_inputs]") {
  const bool over_training_ranks = GENERATE(false, true);
  const bool keeps_stepping = GENERATE(false, true);
  const std::vector<int> counts{2, 5, 0};
  CHECK_NOTHROW(on_ranks(3, [&](int rank, const Group& group) {
    const DistributedDataParallel ddp(
        make_network(rank), group,
        {.bucket_bytes = 64, .average_over_training_ranks = over_training_ranks});
    torch::nn::Sequential alone = make_network(0);
    // Without a step in join(), only an optimizer with no state stays in line.
    const auto settings = torch::optim::SGDOptions(0.1).momentum(keeps_stepping ? 0.9 : 0);
    torch::optim::SGD optimizer(ddp.parameters(), settings);
    torch::optim::SGD own_optimizer(alone->parameters(), settings);

    for (int epoch = 0; epoch < 2; ++epoch) {
      for (int step = 0; step < counts[rank]; ++step) {
        optimizer.zero_grad();
        loss_of(ddp(batch_of(rank, step))).backward();
        optimizer.step();
      }
      keeps_stepping ? ddp.join([&] { optimizer.step(); }) : ddp.join();

      for (int step = 0; step < 5; ++step) {
        own_optimizer.zero_grad();
        const int training = step < 2 ? 2 : 1;
        for (int of = 2 - training; of < 2; ++of) {
          const at::Tensor loss = loss_of(alone->forward(batch_of(of, step)));
          (loss / (over_training_ranks ? training : 3)).backward();
        }
        own_optimizer.step();
      }
      expect_close(ddp.parameters(), alone->parameters());
    }
  }));
}

TEST_CASE("Buffers come from a replica that is still training", "[uneven_inputs]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(torch::nn::BatchNorm1d(4), group);
    for (int step = 0; step < 1 + 2 * rank; ++step) {
      loss_of(ddp(batch_of(rank, step))).backward();
    }
    ddp.join();
    torch::nn::BatchNorm1d alone(4);
    for (const at::Tensor& batch : {batch_of(0, 0), batch_of(1, 1), batch_of(1, 2)}) {
      alone(batch);
    }
    expect_close(ddp->buffers(), alone->buffers(), 0);
  }));
}

TEST_CASE("An optimizer's state that fell behind in join() is an error on all ranks",
          "[uneven_inputs]") {
  const bool is_adam = GENERATE(false, true);
  const bool has_idle_step = GENERATE(false, true);
  const int second_epoch = GENERATE(1, 3);
  CHECK_NOTHROW(on_ranks(2, [&](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_network(rank), group);
    torch::optim::Adam adam(ddp.parameters(), 1e-3);
    torch::optim::SGD sgd(ddp.parameters(), torch::optim::SGDOptions(0.01).momentum(0.9));
    torch::optim::Optimizer& optimizer =
        is_adam ? static_cast<torch::optim::Optimizer&>(adam) : sgd;
    const auto epoch = [&](int steps) {
      for (int step = 0; step < steps; ++step) {
        optimizer.zero_grad();
        loss_of(ddp(batch_of(rank, step))).backward();
        optimizer.step();
      }
      has_idle_step ? ddp.join([] {}) : ddp.join();
    };
    epoch(2 + rank);
    expect_error<UsageError>([&] { epoch(second_epoch); }, {"drifted", "optimizer.step()"});
    expect_error<UsageError>([&] { epoch(second_epoch); }, {"drifted"});
  }));
}

TEST_CASE("Replicas that differ only by rounding after a join() go on", "[uneven_inputs]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_network(rank), group);
    if (rank == 0) {
      loss_of(ddp(batch_of(rank))).backward();
    }
    ddp.join();
    for (const at::Tensor& parameter : ddp.parameters()) {
      parameter.detach().mul_(1 + rank * 1.2e-7);
    }
    for (int step = 0; step < 3; ++step) {
      ddp->zero_grad();
      loss_of(ddp(batch_of(rank, step))).backward();
      expect_close(gradients_of(ddp.module()), joined_gradients(step));
    }
  }));
}

TEST_CASE("A rank that waited in join() brings no gradient into the next epoch",
          "[uneven_inputs]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_network(rank), group);
    if (rank == 0) {
      loss_of(ddp(batch_of(rank))).backward();
      ddp->zero_grad();
    }
    ddp.join();
    loss_of(ddp(batch_of(rank, 1))).backward();
    expect_close(gradients_of(ddp.module()), joined_gradients(1));
  }));
}

TEST_CASE("What a rank has accumulated before join() counts in the next average",
          "[uneven_inputs]") {
  const bool over_training_ranks = GENERATE(false, true);
  CHECK_NOTHROW(on_ranks(2, [&](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_network(rank), group,
                                      {.average_over_training_ranks = over_training_ranks});
    std::vector<Tensors> averages;
    const auto step = [&] { averages.push_back(gradients_of(ddp.module())); };
    if (rank == 0) {
      const NoSyncGuard accumulate = ddp.no_sync();
      loss_of(ddp(batch_of(0))).backward();
    }
    for (int batch = 0; batch < 2 * rank; ++batch) {
      ddp->zero_grad();
      loss_of(ddp(batch_of(1, batch))).backward();
      step();
    }
    ddp.join(step);

    torch::nn::Sequential alone = make_network(0);
    (loss_of(alone->forward(batch_of(1, 1))) / (over_training_ranks ? 1 : 2)).backward();
    expect_close(averages.at(0), joined_gradients(0));
    expect_close(averages.at(1), gradients_of(*alone));
  }));
}

}  // namespace
}  // namespace tensorcall::test
