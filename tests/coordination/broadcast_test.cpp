#include <fstream>
#include <malloc.h>
#include <ranges>

#include <tensorcall/autograd/autograd.h>

#include "support/probes.h"
#include "support/sanitized.h"

using namespace tensorcall::test;

namespace broadcasts {

struct Counted {
  static inline int encodings = 0;
  at::Tensor tensor;
};

}  // namespace broadcasts

template <>
struct tensorcall::Codec<broadcasts::Counted> {
  static constexpr std::string_view name = "Counted";
  static void encode(Writer& out, const broadcasts::Counted& value) {
    ++broadcasts::Counted::encodings;
    out.write(value.tensor);
  }
  static broadcasts::Counted decode(Reader& in) { return {in.read<at::Tensor>()}; }
};

namespace broadcasts {
namespace {

std::vector<at::Tensor> kept;

/// It spoils its argument, which no other worker may notice.
int64_t spoil(Counted weights, rpc::RRef<int64_t> bonus) {
  const auto total = weights.tensor.sum().item<int64_t>();
  weights.tensor.fill_(-1);
  return total + bonus.to_here() + rpc::get_worker_info().rank;
}

at::Tensor times_rank(const at::Tensor& x) {
  return x * rpc::get_worker_info().rank;
}

/// Keeps the tensor. Returns the name of the shared file that it lies in, or nothing.
std::string keep(const at::Tensor& weights) {
  kept.push_back(weights);
  const std::string start =
      c10::str(std::hex, reinterpret_cast<uintptr_t>(weights.data_ptr()), '-');
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.starts_with(start) && line.find("/memfd:") != std::string::npos) {
      return line.substr(line.find("/memfd:"));
    }
  }
  return {};
}

at::Tensor take_kept() {
  return at::stack(std::exchange(kept, {}));
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&spoil, &times_rank, &keep, &take_kept>();
}

TEST_CASE("A broadcast encodes once, and gives each worker a value of its own") {
  shared_cluster(3, serve);
  for (const int64_t size : {4, 1 << 18, 1 << 20}) {
    const Counted weights{at::ones({size})};
    Counted::encodings = 0;
    const auto replies =
        rpc::broadcast<&spoil>(rpc::get_workers(), weights, rpc::remote<&sum>(1, 1, 9));
    CHECK(Counted::encodings == 1);
    CHECK(weights.tensor.sum().item<int64_t>() == size);
    weights.tensor.zero_();
    CHECK(rpc::wait_all(replies) == std::vector{size + 10, size + 11, size + 12});

    weights.tensor.fill_(1);
    const auto lent = rpc::broadcast<&spoil>({0, 1}, rpc::borrow(weights), rpc::make_rref(size));
    CHECK(rpc::wait_all(lent) == std::vector{2 * size, 2 * size + 1});
    CHECK(weights.tensor.sum().item<int64_t>() == size);
  }
  CHECK(all_references_end());
  const auto is_odd = [](int rank) { return rank % 2 == 1; };
  CHECK(rpc::broadcast<&sum>(std::views::iota(0, 3) | std::views::filter(is_odd), 1, 2).size() ==
        1);
  CHECK(rpc::broadcast<&sum>(std::vector<std::string>(), 1, 2).empty());

  const Gate gate = Gate::make();
  CHECK_FAILS(rpc::broadcast<&wait_at>({"worker1", "nobody"}, gate), rpc::UsageError, "nobody");
  CHECK(rpc::rpc_sync<&arrivals>(1, gate) == 0);
}

TEST_CASE("A broadcast's workers share one copy of a large tensor") {
  end_shared_cluster();
  static std::vector<c10::Storage> sent;
  {
    LocalCluster workers(3, [](Setup& worker) {
      serve(worker);
      if (worker.rank == 0) {
        worker.wrap = tamper([](int /*to*/, const rpc::detail::Message& message) {
          if (!message.blobs.empty()) {
            sent.push_back(message.blobs.front().storage);
          }
          return Fate{};
        });
      }
    });
    const at::Tensor weights = at::ones({1 << 18});
    rpc::wait_all(workers[0].broadcast<&times_rank>({1, 2}, weights));
    REQUIRE(sent.size() == 2);
    CHECK(sent[0].is_alias_of(sent[1]));
    CHECK_FALSE(sent[0].is_alias_of(weights.storage()));
  }
  sent.clear();
}

TEST_CASE("Workers on one host map one copy of a broadcast, which later ones leave alone") {
  const rpc::Agent& agent = shared_cluster(3, serve).agent();
  const at::Tensor values = at::rand({3, 1 << 20});
  for (const at::Tensor& weights : values.unbind()) {
    const uint64_t before = agent.stats().traffic.direct_bytes;
    const auto files = rpc::wait_all(rpc::broadcast<&keep>({1, 2}, weights));
    CHECK(files[0] == files[1]);
    CHECK(files[0].empty() == (agent.stats().traffic.direct_bytes == before));
  }
  for (const int rank : {1, 2}) {
    CHECK(rpc::rpc_sync<&take_kept>(rank).equal(values));
  }
}

TEST_CASE("Gradients come back from every worker of a broadcast") {
  shared_cluster(3, serve);
  const at::Tensor x = at::ones({2}).requires_grad_();
  const rpc::autograd::Context context;
  context.backward({at::stack(rpc::wait_all(rpc::broadcast<&times_rank>({1, 2}, x))).sum()});
  CHECK(rpc::autograd::gradient(context.id(), x).equal(at::full({2}, 3.0)));
}

TEST_CASE("wait_any gives the first future that has a value or an error") {
  shared_cluster(3, serve);
  const Gate gate = Gate::make();
  std::vector futures{rpc::rpc_async<&value_after>(1, gate, 1),
                      rpc::rpc_async<&value_after>(2, gate, 2)};
  CHECK_FALSE(rpc::wait_any(futures, 0s));
  CHECK_FALSE(rpc::wait_any(futures, 2ms));
  rpc::rpc_async<&open_gate>(2, gate);
  CHECK(rpc::wait_any(futures) == 1);
  futures[1] = rpc::rpc_async<&fail_with>(2, "no");
  CHECK(rpc::wait_any(futures) == 1);
  rpc::rpc_async<&open_gate>(1, gate);
  futures[0].get();
  CHECK(rpc::wait_any(futures, 0s) == 0);
  CHECK_FAILS(rpc::wait_any(std::vector<rpc::Future<int>>()), rpc::UsageError, "no future");
}

TEST_CASE("wait_any in a loop on the same futures leaks nothing") {
  end_shared_cluster();
  const std::vector<rpc::Promise<int>> promises(100);
  std::vector<rpc::Future<int>> futures;
  futures.reserve(promises.size());
  for (const auto& promise : promises) {
    futures.push_back(promise.get_future());
  }
  const auto bytes_after = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      REQUIRE_FALSE(rpc::wait_any(futures, 50us));
    }
    return mallinfo2().uordblks;
  };
  const size_t before = bytes_after(10);
  // One pointer for each future and round would be 1.6 MB.
  CHECK((kSanitized || bytes_after(2000) < before + 200'000));
}

}  // namespace
}  // namespace broadcasts
