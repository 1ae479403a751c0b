// Models, batches and groups for the tests of DistributedDataParallel.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include <tensorcall/rpc/process_group.h>
#include <tensorcall/train/data_parallel.h>

#include "catch_and_torch.h"
#include "support/expect.h"
#include "support/support.h"

namespace tensorcall::test {

using Group = c10::intrusive_ptr<c10d::Backend>;
using Tensors = std::vector<at::Tensor>;

/// Small enough to give each of a test model's weights a bucket of its own.
inline constexpr DataParallelOptions kTinyBuckets{.bucket_bytes = 64};

template <class E, class F>
void expect_error(F action, const Mentions& text) {
  const E error = error_of<E>(action);
  expect(text.match(error), std::string("the error has another text: ") + error.what());
}

inline void expect_close(const Tensors& found, const Tensors& wanted, double tolerance = 1e-5) {
  expect(found.size() == wanted.size(), "the lists differ in length");
  for (size_t i = 0; i < found.size(); ++i) {
    const std::string name = "tensor " + std::to_string(i);
    expect(found[i].defined() == wanted[i].defined(),
           name + (found[i].defined() ? " should be undefined" : " is undefined"));
    if (found[i].defined()) {
      const auto gap = (found[i].to_dense() - wanted[i].to_dense()).abs().max().item<double>();
      expect(gap <= tolerance, c10::str(name, " is off by ", gap));
    }
  }
}

inline Tensors gradients_of(const torch::nn::Module& module) {
  Tensors gradients;
  for (const at::Tensor& parameter : module.parameters()) {
    gradients.push_back(parameter.grad());
  }
  return gradients;
}

/// The same numbers for one seed, on any thread.
inline at::Tensor seeded(at::IntArrayRef shape, int64_t seed) {
  return at::randn(shape, at::make_generator<at::CPUGeneratorImpl>(seed));
}

template <class Pointer>
Pointer with_seed(Pointer module, int64_t seed) {
  const torch::NoGradGuard no_graph;
  int64_t stream = 1000 * seed;
  for (const at::Tensor& parameter : module->parameters()) {
    parameter.copy_(0.4 * seeded(parameter.sizes(), ++stream));
  }
  return module;
}

inline torch::nn::Sequential make_network(int64_t seed) {
  using torch::nn::Linear;
  using torch::nn::Tanh;
  return with_seed(torch::nn::Sequential(Linear(4, 8), Tanh(), Linear(8, 8), Tanh(), Linear(8, 2)),
                   seed);
}

inline at::Tensor batch_of(int rank, int step = 0) {
  return seeded({6, 4}, 1'000'000 + 100 * step + rank);
}

inline at::Tensor loss_of(const at::Tensor& output) {
  return (output - 1).square().mean();
}

/// What one process gets for `make_network(0)` from the batches of ranks 0 and 1 together.
inline Tensors joined_gradients(int step) {
  torch::nn::Sequential alone = make_network(0);
  loss_of(alone->forward(at::cat({batch_of(0, step), batch_of(1, step)}))).backward();
  return gradients_of(*alone);
}

inline Group join_group(int rank, int size, const std::string& init_method,
                        Duration timeout = kPatience) {
  return init_process_group(Setup(rank, size, init_method).options, timeout);
}

/// Runs `work` for each rank of a Gloo group, on a thread of its own. Once all have ended, throws
/// the error of the lowest rank that had one.
inline void on_ranks(int size, const std::function<void(int rank, const Group&)>& work,
                     Duration timeout = kPatience) {
  const FreePort port;
  std::vector<Group> groups(size);
  in_parallel(size, [&](int rank) {
    at::set_num_threads(1);
    groups[rank] = join_group(rank, size, port.init_method(), timeout);
    work(rank, groups[rank]);
  });
}

/// Trains for 50 steps from a seed of this rank's own, beside a model that gets the joined batches.
inline void expect_training_like_one_process(const Group& group,
                                             const DataParallelOptions& options) {
  const auto settings = torch::optim::SGDOptions(0.05).momentum(0.9);
  const DistributedDataParallel ddp(make_network(group->getRank()), group, options);
  torch::optim::SGD optimizer(ddp.parameters(), settings);
  torch::nn::Sequential alone = make_network(0);
  torch::optim::SGD own_optimizer(alone->parameters(), settings);

  for (int step = 0; step < 50; ++step) {
    optimizer.zero_grad();
    loss_of(ddp.forward(batch_of(group->getRank(), step))).backward();
    optimizer.step();

    Tensors batches(group->getSize());
    for (int rank = 0; rank < group->getSize(); ++rank) {
      batches[rank] = batch_of(rank, step);
    }
    own_optimizer.zero_grad();
    loss_of(alone->forward(at::cat(batches))).backward();
    own_optimizer.step();
  }
  expect_close(ddp.parameters(), alone->parameters());
  expect(alone->parameters()[0].dist(make_network(0)->parameters()[0]).item<double>() > 0.1,
         "the model has hardly moved");
}

/// A sparse table under a dense layer.
struct Lookup : torch::nn::Module {
  at::Tensor forward(const at::Tensor& rows) { return head(table(rows)); }

  torch::nn::Embedding table = register_module(
      "table", torch::nn::Embedding(torch::nn::EmbeddingOptions(100, 4).sparse(true)));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(4, 2));
};

/// Each rank has another number of them, and all have row 7.
inline at::Tensor rows_of(int rank) {
  return at::cat({at::full({2}, 7, at::kLong), at::arange(rank + 1) + 10 * (rank + 1)});
}

inline void expect_sparse_average(const Group& group) {
  const DistributedDataParallel ddp(with_seed(std::make_shared<Lookup>(), group->getRank()), group);
  const auto alone = with_seed(std::make_shared<Lookup>(), 0);
  // The second pass adds to the first one's averages.
  for (int pass = 0; pass < 2; ++pass) {
    loss_of(ddp(rows_of(group->getRank()))).backward();
    for (int rank = 0; rank < group->getSize(); ++rank) {
      (loss_of(alone->forward(rows_of(rank))) / group->getSize()).backward();
    }
    expect(ddp->table->weight.grad().is_sparse(), "the table's gradient is dense");
    expect_close(gradients_of(ddp.module()), gradients_of(*alone));
  }
}

}  // namespace tensorcall::test
