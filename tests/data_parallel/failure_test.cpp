#include <csignal>
#include <deque>
#include <latch>

#include <c10/util/ScopeExit.h>

#include "data_parallel/replicas.h"

namespace tensorcall::test {
namespace {

TEST_CASE("Replicas that differ are an error on all, which says how", "[replica_errors]") {
  using torch::nn::Linear;
  using torch::nn::Sequential;
  const auto check = [](const Sequential& odd, const DataParallelOptions& options,
                        const Mentions& text) {
    CHECK_NOTHROW(on_ranks(3, [&](int rank, const Group& group) {
      expect_error<UsageError>(
          [&] {
            DistributedDataParallel(rank == 2 ? odd : Sequential(Linear(4, 8)), group,
                                    rank == 2 ? options : DataParallelOptions());
          },
          text);
      expect_sparse_average(group);  // The group is as good as before.
    }));
  };
  check(Sequential(Linear(8, 4)), {},
        {"rank 2 has parameter '0.weight' as Float[4, 8]",
         "rank 0 has parameter '0.weight' as Float[8, 4]"});
  check(Sequential(Linear(4, 8), Linear(8, 1)), {}, {"'1.weight'", "rank 0 has nothing more"});
  check(Sequential(Linear(4, 8)), kTinyBuckets, {"rank 2 has bucket_bytes = 64"});
  check(Sequential(torch::nn::Tanh()), {}, {"rank 2", "no parameters"});
  Sequential doubles(Linear(4, 8));
  doubles->to(at::kDouble);
  check(doubles, {}, {"as Double[8, 4]", "as Float[8, 4]"});
}

TEST_CASE("Misuse of a replica is an error that says what to do") {
  CHECK_FAILS(DistributedDataParallel(make_network(0), Group()), UsageError, "null process group");
  const FreePort port;
  const Group group = join_group(0, 1, port.init_method());
  CHECK_FAILS(DistributedDataParallel(torch::nn::Linear(nullptr), group), UsageError, "empty");

  const DistributedDataParallel ddp(make_network(0), group);
  const at::Tensor input = batch_of(0).requires_grad_();
  input.register_hook([&](const at::Tensor&) { ddp.join(); });
  CHECK_FAILS(loss_of(ddp(input)).backward(), UsageError, "during a backward pass");

  ddp->to(at::kDouble);
  CHECK_FAILS(ddp(batch_of(0)), UsageError, "'0.weight' was Float", "before wrapping");

  for (const Collectives collectives : {Collectives::Mpi, Collectives::Nccl}) {
    if (!has_collectives(collectives)) {
      CHECK_FAILS(init_process_group(collectives), UsageError, "built without");
    }
  }
  if (has_collectives(Collectives::Nccl) && !torch::cuda::is_available()) {
    CHECK_FAILS(init_process_group(Collectives::Nccl, Setup(0, 1, port.init_method()).options),
                UsageError, "needs a CUDA device");
  }
}

/// Trains until it is killed in the middle of its third backward pass.
int die_in_backward(const Process::Arguments& arguments) {
  const DistributedDataParallel ddp(make_network(1), join_group(4, 5, arguments[0]), kTinyBuckets);
  int passes = 0;
  ddp.parameters()[0].register_hook([&](const at::Tensor&) {
    if (++passes == 3) {
      std::raise(SIGKILL);
    }
  });
  while (true) {
    loss_of(ddp(batch_of(4))).backward();
  }
}

TEST_CASE("A replica's death is an error on all the others, which names it", "[replica_errors]") {
  const FreePort port;
  Process doomed(die_in_backward, {port.init_method()});
  // No survivor leaves before all have heard, not even those that never talk to the dead one.
  std::latch all_heard(4);
  const auto survive = [&](int rank) {
    const DistributedDataParallel ddp(make_network(rank), join_group(rank, 5, port.init_method()),
                                      kTinyBuckets);
    const auto stay = c10::make_scope_exit([&] { all_heard.arrive_and_wait(); });
    const auto train = [&] {
      for (int step = 0; step < 3; ++step) {
        loss_of(ddp(batch_of(rank))).backward();
      }
    };
    expect_error<PeerLostError>(train, {"lost", "rank 4"});
    expect_error<PeerLostError>([&] { ddp.join(); }, {"lost", "rank 4"});
  };
  for (auto& survivor : start_threads(4, survive)) {
    CHECK_NOTHROW(survivor.get());
  }
  CHECK(doomed.wait() == 128 + SIGKILL);
}

TEST_CASE("A replica that stays away is a timeout, and the gradients are kept",
          "[replica_errors]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_network(rank), group);
    if (rank == 0) {
      group->setTimeout(200ms);
      expect_error<TimeoutError>([&] { loss_of(ddp(batch_of(0))).backward(); },
                                 {"timed out", "join()"});
      torch::nn::Sequential alone = make_network(0);
      loss_of(alone->forward(batch_of(0))).backward();
      expect_close(gradients_of(ddp.module()), gradients_of(*alone), 0);
    }
  }));
}

TEST_CASE("A replica whose pass throws half-way can go on with another batch", "[replica_errors]") {
  CHECK_NOTHROW(on_ranks(2, [](int rank, const Group& group) {
    const DistributedDataParallel ddp(make_network(rank), group, kTinyBuckets);
    loss_of(ddp(batch_of(rank))).backward();
    if (rank == 1) {
      ddp.parameters()[0].register_hook([](const at::Tensor&) { expect(false, "a bad batch"); });
      expect_error<std::logic_error>([&] { loss_of(ddp(batch_of(9))).backward(); }, {"bad batch"});
      ddp.parameters()[0].remove_hook(0);
    }
    ddp->zero_grad();
    loss_of(ddp(batch_of(rank, 1))).backward();

    expect_close(gradients_of(ddp.module()), joined_gradients(1));
  }));
}

}  // namespace
}  // namespace tensorcall::test
