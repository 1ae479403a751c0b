#include <sys/mman.h>

#include <ATen/MapAllocator.h>
#include <ATen/StorageUtils.h>
#include <c10/core/CPUAllocator.h>

#include <tensorcall/agent/batcher.h>
#include <tensorcall/agent/runtime/runtime.h>

#include "support/probes.h"

using namespace tensorcall::test;

namespace arguments {

/// Its codec writes a tensor that views a local variable.
struct Ramp {
  explicit Ramp(float first) : start(first) {}
  float start;
};

}  // namespace arguments

template <>
struct tensorcall::Codec<arguments::Ramp> {
  static constexpr std::string_view name = "Ramp";
  static void encode(Writer& out, const arguments::Ramp& ramp) {
    std::vector<float> values(100'000, ramp.start);
    out.write(at::from_blob(values.data(), {std::ssize(values)}));
    std::ranges::fill(values, -1.0F);
  }
  static arguments::Ramp decode(Reader& in) {
    return arguments::Ramp(in.read<at::Tensor>().min().item<float>());
  }
};

namespace arguments {
namespace {

constexpr int64_t kFloats = 32'768;

struct Wrapped {
  std::vector<at::Tensor> tensors;
};

float least(const at::Tensor& x) {
  return x.min().item<float>();
}
float least_inside(const Wrapped& wrapped) {
  return least(wrapped.tensors.at(0));
}
float least_if_any(const std::optional<at::Tensor>& x) {
  return least(x.value());
}
float start_of(Ramp ramp) {
  return ramp.start;
}

class Keeper {
 public:
  explicit Keeper(at::Tensor x) : kept_(std::move(x)) {}
  float kept() const { return least(kept_); }
  float look(const at::Tensor& x) const { return least(x); }

 private:
  at::Tensor kept_;
};

std::atomic<int> changed_arguments = 0;
void expect_ones(const at::Tensor& x) {
  changed_arguments += x.eq(1).all().item<bool>() ? 0 : 1;
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry
      .add<&least, &least_inside, &least_if_any, &start_of, &Keeper::kept, &Keeper::look,
           &expect_ones>()
      .add_constructor<Keeper, at::Tensor>();
}

/// Two workers, of which the first sends no large message until `release`. Nor does it tell the
/// other of calls that it has given up, as if that news were slower.
struct SlowSender {
  void release() const { gate.set_value(); }

  rpc::Promise<void> gate;
  /// Where the first blob of the latest large message lay.
  std::atomic<const void*> sent_from = nullptr;
  LocalCluster workers{2, [this](Setup& worker) {
                         serve(worker);
                         worker.wrap =
                             tamper([this, hold = gate.get_future()](int, const Message& message) {
                               if (message.header.service == ServiceId::Cancellations) {
                                 return Fate{.copies = 0};
                               }
                               if (message.blobs.empty()) {
                                 return Fate{};
                               }
                               sent_from = message.blobs.front().data();
                               return Fate{.hold = hold};
                             });
                       }};
};

TEST_CASE("Each call sees its arguments as they were when it was made", "[arguments]") {
  SlowSender slow;
  rpc::Agent& agent = slow.workers[0];
  const int to = SELF_OR_PEER;
  std::vector<float> memory(kFloats);
  const at::Tensor x =
      GENERATE(false, true) ? at::from_blob(memory.data(), {kFloats}) : at::empty({kFloats});
  const auto keeper = agent.remote<Keeper>(to, at::zeros({1}));

  std::vector<rpc::Future<float>> seen;
  std::vector<float> expected;
  for (int k = 0; k < 20; ++k) {
    x.fill_(k);
    seen.insert(
        seen.end(),
        {agent.rpc_async<&least>(to, x), agent.rpc_async<&least>(to, x.view({2, -1})),
         agent.rpc_async<&least>(to, at::Tensor(x)), agent.rpc_async<&least_if_any>(to, x),
         agent.rpc_async<&least_inside>(to, Wrapped{{x}}),
         agent.rpc_async<&start_of>(to, Ramp(static_cast<float>(k))),
         agent.remote<&least>(to, x).to_here_async(),
         agent.remote<Keeper>(to, x).rpc_async<&Keeper::kept>(), keeper.rpc_async<&Keeper::look>(x),
         keeper.remote<&Keeper::look>(x).to_here_async()});
    expected.resize(seen.size(), static_cast<float>(k));
  }
  x.fill_(-1);
  slow.release();
  CHECK(rpc::wait_all(seen) == expected);
}

TEST_CASE("A call that has timed out never runs on what its caller wrote afterwards",
          "[arguments]") {
  SlowSender slow;
  changed_arguments = 0;
  // These go in place, through one pipe, and in halves.
  for (const int64_t size : {kFloats, 3 * kFloats * 8, 8 * kFloats * 8}) {
    const at::Tensor x = at::ones({size});
    CHECK_THROWS_AS(slow.workers[0].rpc_sync<&expect_ones>({1, 200ms}, x), rpc::TimeoutError);
    x.zero_();
  }
  slow.release();
  CHECK(slow.workers[0].rpc_sync<&least>(1, at::ones({kFloats})) == 1);
  CHECK(eventually([&] { return slow.workers[1].stats().peers.at(0).handled.calls == 4; }));
  CHECK(changed_arguments == 0);
}

TEST_CASE("Memory under a from_blob tensor may be unmapped once its call has timed out",
          "[arguments]") {
  constexpr size_t kBytes = size_t{8} << 20U;
  SlowSender slow;
  void* memory =
      ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(memory != MAP_FAILED);
  CHECK_THROWS_AS(slow.workers[0].rpc_sync<&least>({1, 50ms}, at::from_blob(memory, {kBytes / 4})),
                  rpc::TimeoutError);
  // The addresses stay taken, so that nothing else makes them readable again.
  REQUIRE(::mprotect(memory, kBytes, PROT_NONE) == 0);
  slow.release();
  CHECK(slow.workers[0].rpc_sync<&least>(1, at::ones({kFloats})) == 1);
  CHECK(eventually([&] { return slow.workers[1].stats().peers.at(0).handled.calls == 2; }));
  ::munmap(memory, kBytes);
}

TEST_CASE("A call to a Batcher sees its tensors as they were", "[arguments]") {
  const LocalCluster workers(1);
  rpc::Batcher<at::Tensor(at::Tensor)> batcher({.max_size = 3, .max_delay = 1h},
                                               [](at::Tensor rows) { return rows; });
  const at::Tensor x = at::empty({2});
  std::vector<rpc::Future<at::Tensor>> rows;
  rows.reserve(3);
  for (int k = 0; k < 3; ++k) {
    rows.push_back(batcher(x.fill_(k)));
  }
  for (int k = 0; k < 3; ++k) {
    CHECK(least(rows[k].get()) == static_cast<float>(k));
  }
}

TEST_CASE("An all-gather keeps no hold on the tensors that it was given", "[arguments]") {
  LocalCluster workers(2);
  const at::Tensor early = at::ones({3});
  CHECK_THROWS_AS(workers[1].all_gather(early, {.timeout = 20ms}), rpc::TimeoutError);
  early.zero_();

  const at::Tensor late = at::full({3}, 2.0);
  const std::vector<at::Tensor> all = workers[0].all_gather(late);
  late.zero_();
  CHECK(least(all.at(0)) == 2);
  CHECK(least(all.at(1)) == 1);
}

TEST_CASE("A tensor that arrives outside a context can be changed in place as the original can",
          "[arguments]") {
  static constexpr rpc::Function<"arguments.relu", at::Tensor(at::Tensor)> relu;
  static constexpr rpc::Function<"arguments.same", at::Tensor(at::Tensor)> same;
  LocalCluster workers(2, [](Setup& worker) {
    worker.registry.add<relu>([](at::Tensor x) { return x.relu_(); });
    worker.registry.add<same>([](at::Tensor x) { return x; });
  });
  const int to = SELF_OR_PEER;
  const at::Tensor leaf = torch::tensor({-1.0, 3.0}, torch::requires_grad());

  const at::Tensor result = workers[0].rpc_sync<relu>(to, leaf * 2);
  CHECK(result.mul_(2).equal(torch::tensor({0.0, 12.0})));
  (result * 5).sum().backward();
  CHECK(result.grad().equal(torch::tensor({5.0, 5.0})));
  CHECK_FALSE(leaf.grad().defined());

  const at::Tensor echoed = workers[0].rpc_sync<same>(to, leaf);
  CHECK((echoed.is_leaf() && echoed.requires_grad()));
}

// The rest uses rpc::borrow.

TEST_CASE("Blocking calls, temporaries and borrowed tensors are sent without a copy",
          "[arguments]") {
  SlowSender slow;
  slow.release();
  rpc::Agent& agent = slow.workers[0];
  const auto keeper = agent.remote<Keeper>(1, at::zeros({1}));
  const auto is_sent_in_place = [&](const std::function<float(at::Tensor&)>& send) {
    at::Tensor x = at::full({kFloats}, 7.0);
    const void* const memory = x.const_data_ptr();
    REQUIRE(send(x) == 7);
    return slow.sent_from == memory;
  };
  using Tensor = at::Tensor;

  CHECK_FALSE(is_sent_in_place([&](Tensor& x) { return agent.rpc_async<&least>(1, x).get(); }));
  CHECK(is_sent_in_place([&](Tensor& x) { return agent.rpc_sync<&least>(1, x); }));
  CHECK(is_sent_in_place([&](Tensor& x) { return keeper.rpc_sync<&Keeper::look>(x); }));
  CHECK(
      is_sent_in_place([&](Tensor& x) { return agent.rpc_async<&least>(1, std::move(x)).get(); }));
  CHECK(is_sent_in_place([&](Tensor& x) {
    Wrapped wrapped;
    wrapped.tensors.push_back(std::move(x));
    return agent.rpc_async<&least_inside>(1, std::move(wrapped)).get();
  }));
  CHECK(is_sent_in_place(
      [&](Tensor& x) { return agent.remote<Keeper>(1, std::move(x)).rpc_sync<&Keeper::kept>(); }));
  CHECK(is_sent_in_place(
      [&](Tensor& x) { return agent.rpc_async<&least>(1, rpc::borrow(x)).get(); }));
  CHECK(is_sent_in_place(
      [&](Tensor& x) { return agent.rpc_async<&least_if_any>(1, rpc::borrow(x)).get(); }));
  CHECK(is_sent_in_place([&](Tensor& x) {
    return agent.remote<&least_inside>(1, rpc::borrow(Wrapped{{x}})).to_here();
  }));
  CHECK(is_sent_in_place([&](Tensor& x) {
    return agent.remote<Keeper>(1, rpc::borrow(x)).rpc_sync<&Keeper::kept>();
  }));
  CHECK(is_sent_in_place([&](Tensor& x) {
    return keeper.rpc_async<&Keeper::look>(rpc::borrow(at::from_blob(x.data_ptr(), {kFloats})))
        .get();
  }));
}

TEST_CASE("A borrowed temporary may die before its call is sent", "[arguments]") {
  SlowSender slow;
  const auto start = slow.workers[0].rpc_async<&start_of>(1, rpc::borrow(Ramp(3)));
  slow.release();
  CHECK(start.get() == 3);
}

TEST_CASE("A worker that borrows a tensor for a call to itself gets one of its own",
          "[arguments]") {
  LocalCluster workers(1, serve);
  const at::Tensor x = at::ones({kFloats});
  const auto keeper = workers[0].remote<Keeper>(0, rpc::borrow(x));
  REQUIRE(keeper.rpc_sync<&Keeper::kept>() == 1);
  x.zero_();
  CHECK(keeper.rpc_sync<&Keeper::kept>() == 1);
}

TEST_CASE("A borrowed tensor may be changed once its call has been cancelled", "[arguments]") {
  SlowSender slow;
  changed_arguments = 0;
  const at::Tensor x = at::ones({kFloats});
  CHECK(slow.workers[0].rpc_async<&expect_ones>(1, rpc::borrow(x)).cancel());
  x.zero_();
  slow.release();
  CHECK(eventually([&] { return slow.workers[1].stats().peers.at(0).handled.calls == 1; }));
  CHECK(changed_arguments == 0);
}

TEST_CASE("A tensor's memory outlives a resize until the call that timed out has been sent",
          "[arguments]") {
  static std::atomic<bool> is_freed;
  is_freed = false;
  SlowSender slow;
  auto* const memory = new float[kFloats];
  c10::DataPtr owner(
      memory, memory,
      [](void* floats) {
        delete[] static_cast<float*>(floats);
        is_freed = true;
      },
      c10::kCPU);
  at::Tensor x = at::empty({0}).set_(c10::Storage(c10::Storage::use_byte_size_t(),
                                                  kFloats * sizeof(float), std::move(owner),
                                                  c10::GetCPUAllocator(), /*resizable=*/true));
  x.fill_(1);
  at::Tensor twin = GENERATE(false, true) ? x._lazy_clone() : x.clone();
  for (int i = 0; i < 2; ++i) {
    CHECK_THROWS_AS(slow.workers[0].rpc_sync<&expect_ones>({1, 10ms}, x), rpc::TimeoutError);
  }
  CHECK(x.const_data_ptr() == memory);
  CHECK(x._lazy_clone().equal(twin));
  x.mul_(2);
  CHECK(twin.equal(at::ones({kFloats})));
  twin.reset();
  x.resize_({2 * kFloats});
  CHECK_FALSE(is_freed);
  slow.release();
  CHECK(eventually([] { return is_freed.load(); }));
  CHECK(x.narrow(0, 0, kFloats).equal(at::full({kFloats}, 2.0)));
}

TEST_CASE("A tensor in shared memory can be lent, and stays shared after a timeout",
          "[arguments]") {
  SlowSender slow;
  at::Tensor x = at::full({kFloats}, 3.0);
  at::share_memory_(x);
  CHECK_THROWS_AS(slow.workers[0].rpc_sync<&least>({1, 10ms}, x), rpc::TimeoutError);
  CHECK(at::MapAllocator::fromDataPtr(x.storage().data_ptr()) != nullptr);
  slow.release();
  CHECK(slow.workers[0].rpc_sync<&least>(1, x) == 3);
}

TEST_CASE("A call that borrows memory from_blob ends only once nothing can read that memory",
          "[arguments]") {
  SlowSender slow;
  std::vector<float> memory(kFloats, 1);
  const rpc::Promise<bool> freed_on_pool;
  const auto deleter = [&](void*) {
    freed_on_pool.set_value(slow.workers[0].core()->pool().owns_this_thread());
  };
  const auto call = slow.workers[0].rpc_async<&least>(
      {1, 10ms}, rpc::borrow(at::from_blob(memory.data(), {kFloats}, deleter)));
  CHECK_FALSE(call.wait_for(200ms));
  slow.release();
  CHECK_THROWS_AS(call.get(), rpc::TimeoutError);
  CHECK(freed_on_pool.get_future().get());
}

}  // namespace
}  // namespace arguments
