// The sum through shared memory, with a barrier in place of the group's all-reduce.

#include <atomic>
#include <barrier>

#include <tensorcall/train/ddp/host_sum.h>

#include "data_parallel/replicas.h"

namespace tensorcall::test {
namespace {

using detail::HostSum;
using detail::SharedFile;

TEST_CASE("Ranks on one host get the same bits, whether or not one is late", "[data_parallel]") {
  constexpr int kSummers = 3;
  constexpr int kRounds = 200;
  const SharedFile file = SharedFile::create(HostSum::file_size(kSummers)).value();
  std::barrier all_reduce(kSummers);
  std::array<std::atomic<int>, kRounds> fallbacks{};
  in_parallel(kSummers, [&](int rank) {
    const auto sum = HostSum::map(file, rank, kSummers);
    for (int round = 0; round < kRounds; ++round) {
      const auto part = [&](int of) { return seeded({round + 1}, kSummers * round + of); };
      if (round % 10 == rank) {
        expect(eventually([&] { return fallbacks.at(round) == kSummers - 1; }), "nobody gave up");
      }
      const at::Tensor tensor = part(rank);
      sum->sum(tensor, [&] {
        ++fallbacks.at(round);
        all_reduce.arrive_and_wait();
      });
      expect(tensor.equal(part(0) + part(1) + part(2)), "a sum is wrong");
    }
  });
  CHECK(std::ranges::all_of(fallbacks, [](int count) { return count % kSummers == 0; }));
}

TEST_CASE("A rank that has met another model's sum keeps the all-reduce's result from then on",
          "[data_parallel]") {
  const SharedFile file = SharedFile::create(HostSum::file_size(2)).value();
  const std::array sums{HostSum::map(file, 0, 2), HostSum::map(file, 1, 2)};
  for (const int rank : {0, 1, 0}) {
    const at::Tensor tensor = at::ones({4});
    sums.at(rank)->sum(tensor, [&] { tensor.fill_(7); });
    CHECK(tensor.equal(at::full({4}, 7.0)));
  }
}

}  // namespace
}  // namespace tensorcall::test
