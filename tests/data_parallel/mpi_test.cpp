// Hidden tests, which CTest runs on every rank of an MPI job.

#include "data_parallel/replicas.h"

namespace tensorcall::test {
namespace {

Group mpi_group(Duration timeout = kPatience) {
  at::set_num_threads(1);
  Group group = init_process_group(Collectives::Mpi, {}, timeout);
  REQUIRE(group->getBackendName() == "mpi");
  REQUIRE(group->getSize() == 3);
  return group;
}

TEST_CASE("MPI's collectives take tensors of any dtype and strides", "[.mpi]") {
  const Group group = mpi_group();
  const int rank = group->getRank();
  for (const auto dtype :
       {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kInt, at::kByte}) {
    CAPTURE(dtype);
    const auto filled = [&](int scale) {
      return (at::arange(6) * scale).to(dtype).view({2, 3}).t();
    };
    Tensors tensors{filled(rank + 1)};
    group->allreduce(tensors)->wait();
    CHECK(tensors[0].equal(filled(6)));

    tensors = {filled(rank + 1)};
    group->allreduce(tensors, {.reduceOp = c10d::ReduceOp::MAX})->wait();
    CHECK(tensors[0].equal(filled(3)));

    tensors = {filled(rank + 1)};
    std::vector<Tensors> rooms{{filled(0), filled(0), filled(0)}};
    group->allgather(rooms, tensors)->wait();
    CHECK(at::stack(rooms[0]).equal(at::stack({filled(1), filled(2), filled(3)})));

    group->broadcast(tensors, {.rootRank = 1})->wait();
    CHECK(tensors[0].equal(filled(2)));
  }
  Tensors empty{at::empty({0})};
  CHECK(group->allreduce(empty)->wait());
  CHECK(group->barrier()->wait());

  Tensors sparse{at::ones({2}).to_sparse()};
  CHECK_FAILS(group->allreduce(sparse), UsageError, "dense CPU");
  CHECK_FAILS(group->broadcast(empty, {.rootRank = 3}), UsageError, "no rank 3");
  CHECK_FAILS(init_process_group(Collectives::Mpi, {.world_size = 4}), UsageError, "of 3",
              "mpirun");
}

TEST_CASE("Replicas on MPI match one process, with dense and sparse gradients",
          "[.mpi][data_parallel]") {
  const Group group = mpi_group();
  CHECK_NOTHROW(expect_training_like_one_process(group, kTinyBuckets));
  CHECK_NOTHROW(expect_sparse_average(mpi_group()));
}

// This leaves MPI unusable, so it has a job of its own.
TEST_CASE("A replica that stays away from an MPI group is a timeout",
          "[.mpi_timeout][replica_errors]") {
  const Group group = mpi_group();
  const DistributedDataParallel ddp(make_network(0), group);
  group->setTimeout(200ms);
  if (group->getRank() == 0) {
    CHECK_FAILS(loss_of(ddp(batch_of(0))).backward(), TimeoutError, "timed out after 200 ms");
    CHECK_FAILS(group->barrier()->wait(), TimeoutError, "timed out");
  }
}

}  // namespace
}  // namespace tensorcall::test
