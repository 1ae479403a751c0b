// Models that change after DistributedDataParallel has wrapped them.

#include "data_parallel/replicas.h"

namespace tensorcall::test {
namespace {

struct Tunable : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return head(dropout(body(x))); }

  torch::nn::Linear body = register_module("body", torch::nn::Linear(4, 4));
  torch::nn::Dropout dropout = register_module("dropout", torch::nn::Dropout(0.0));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(4, 2));
};

std::shared_ptr<Tunable> make_tunable(int seed) {
  return with_seed(std::make_shared<Tunable>(), seed);
}

void replace_head(Tunable& model) {
  model.head = model.replace_module("head", torch::nn::Linear(4, 2));
}

/// Checks that `model` has the average of its own gradients on the batches of ranks 0 and 1.
void expect_averaged(Tunable& model) {
  const at::Tensor loss = loss_of(model.forward(at::cat({batch_of(0), batch_of(1)})));
  for (const at::Tensor& parameter : model.parameters()) {
    if (parameter.requires_grad()) {
      expect_close({parameter.grad()}, torch::autograd::grad({loss}, {parameter}, {}, true));
    }
  }
}

TEST_CASE("A tensor that is added to a wrapped model, on any rank, is an error on all",
          "[replica_errors]") {
  using Change = std::pair<void (*)(Tunable&), std::string>;
  const Change change =
      GENERATE(Change(replace_head, "parameter 'head.weight'"),
               Change([](Tunable& model) { model.register_parameter("gain", at::ones({1})); },
                      "parameter 'gain'"),
               Change([](Tunable& model) { model.body->register_buffer("mask", at::ones({1})); },
                      "buffer 'body.mask'"));
  const bool on_all_ranks = GENERATE(true, false);
  CHECK_NOTHROW(on_ranks(2, [&](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_tunable(rank), group, kTinyBuckets);
    loss_of(ddp(batch_of(rank))).backward();
    if (on_all_ranks || rank == 1) {
      change.first(ddp.module());
    }
    const Mentions text{change.second, on_all_ranks ? "rank 0" : "rank 1", "wrap it again"};
    expect_error<UsageError>([&] { loss_of(ddp(batch_of(rank))).backward(); }, text);
    expect_error<UsageError>([&] { ddp.join(); }, text);
  }));
}

TEST_CASE("A replaced layer is averaged once the model is wrapped again", "[data_parallel]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const auto model = make_tunable(rank);
    DistributedDataParallel ddp(model, group);
    replace_head(*model);
    ddp = DistributedDataParallel(model, group);
    loss_of(ddp(batch_of(rank))).backward();
    expect_averaged(*model);
  }));
}

TEST_CASE("A layer with no tensors can be replaced in a wrapped model", "[data_parallel]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_tunable(rank), group);
    ddp->dropout = ddp->replace_module("dropout", torch::nn::Dropout(0.0));
    loss_of(ddp(batch_of(rank))).backward();
    expect_averaged(ddp.module());
  }));
}

TEST_CASE("A tensor that is converted on one rank during a step is an error on all",
          "[replica_errors]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_tunable(rank), group);
    if (rank == 1) {
      ddp->head->to(at::kDouble);
    }
    expect_error<UsageError>([&] { loss_of(ddp->body(batch_of(rank))).backward(); },
                             {"rank 1", "'head.weight' was Float"});
  }));
}

TEST_CASE("A thawed layer is averaged, even if the wrapper's forward is never called",
          "[data_parallel]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const auto model = make_tunable(rank);
    const auto train_only = [&](const torch::nn::Linear& layer) {
      for (const at::Tensor& parameter : model->parameters()) {
        parameter.set_requires_grad(parameter.is_same(layer->weight));
      }
    };
    train_only(model->head);
    const DistributedDataParallel ddp(model, group);
    expect(!model->body->weight.requires_grad(), "wrapping has thawed a parameter");
    train_only(model->body);
    loss_of(model->forward(batch_of(rank))).backward();
    expect_averaged(*model);
  }));
}

}  // namespace
}  // namespace tensorcall::test
