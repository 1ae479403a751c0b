// What becomes of calls when a device runs out of memory or fails, or its process dies.

#include <deque>

#include <tensorcall/transport/bulk/staging.h>

#include "device/devices.h"
#include "device/gpu_memory.h"
#include "device/late_channels.h"
#include "late_device/late_device.h"

namespace faults {
namespace {

using namespace tensorcall::test;

/// The floats of a tensor that travels in several pieces.
int64_t large() {
  return (on_real_gpu() ? 256 : 20) * kMiB / 4;
}

/// While this is on, the device has room for small tensors, and none for a `large` one.
void make_memory_scarce(bool on) {
  const auto room = on ? std::optional(large() * 3) : std::nullopt;
  on_real_gpu() ? limit_gpu_memory(room) : late::limit_allocations(room);
}

std::atomic<int> consumed = 0;

void consume(const at::Tensor& /*x*/) {
  ++consumed;
}

/// Sends worker0 a tensor that will not be ready for longer than the test takes.
void send_behind_endless_work() {
  const OtherStream other(device(0));
  const at::Tensor x = at::zeros({5}, device(0));
  if (on_real_gpu()) {
    const at::Tensor square = at::zeros({16384, 16384}, device(0));
    at::Tensor product = at::empty_like(square);
    x.clone();  // Whatever sending allocates or loads must not have to wait behind the products.
    for (int i = 0; i < 200; ++i) {
      at::mm_out(product, square, square);
    }
  } else {
    static const auto& hold [[maybe_unused]] = *new late::Hold(other.stream());
  }
  (void)rpc::rpc_async<&consume>(0, x);
}

/// Fails an assertion in a kernel, after which every use of the GPU by this process is an error.
bool ruin_gpu() try {
  const at::Tensor absent = at::full({1}, 9, at::TensorOptions(device(0)).dtype(at::kLong));
  at::zeros({2}, device(0)).index_select(0, absent).cpu();
  return false;
} catch (const c10::Error&) {
  return true;
}

void multiply_and_wait(Gate gate) {
  const at::Tensor square = at::ones({64, 64}, device(0));
  at::mm(square, square);
  wait_at(gate);
}

void serve(Setup& worker) {
  serve_worker0s_device(worker);
  worker.options.limits.max_queued_bytes = 2 * large() * sizeof(float);
  if (worker.rank != 0) {
    worker.options.set_device_map(0, {{device(0), device(0)}});
  }
  worker.registry.add<&make_memory_scarce, &consume, &send_behind_endless_work, &ruin_gpu>()
      .add<&multiply_and_wait, &gpu_bytes_in_use>();
}

/// A group of processes in which worker0 and worker1 have agreed on channels, if they can.
struct Settled : ProcessCluster {
  explicit Settled(int world_size, Configure configure = serve)
      : ProcessCluster(world_size, configure) {
    REQUIRE(settles_on_channels(agent(), 1));
  }
};

/// Checks that no stream which the library uses waits for a dead peer, and that worker2 is served.
void check_device_goes_on() {
  for (int i = 0; i < 32; ++i) {
    const c10::MultiStreamGuard aside(rpc::detail::side_streams(device(0)));
    const auto reached = rpc::detail::Fence(device(0));
    REQUIRE(eventually([&] { return reached.passed(); }));
  }
  CHECK(holds(rpc::rpc_sync<&identity>(2, pending(6, large(), device(0))), 6));
}

TEST_CASE("An argument for which the callee's device has no room fails that call alone") {
  need_device();
  const Settled group(2);
  const at::Tensor x = pending(1, large(), device(0));
  rpc::rpc_sync<&make_memory_scarce>(1, true);
  // Together these overfill the peer's window, unless each gives its share of that back.
  for (int i = 0; i < 3; ++i) {
    const auto too_large = rpc::rpc_async<&where>(1, x);
    const auto behind = rpc::rpc_async<&identity>(1, pending(2, 5, device(0)));
    CHECK_FAILS(too_large.get(), rpc::ProtocolError, "worker1", device(0).str(), "out of memory");
    CHECK(holds(behind.get(), 2));
  }
  rpc::rpc_sync<&make_memory_scarce>(1, false);
  CHECK(rpc::rpc_sync<&arrives_with>(1, x, 1.0));
}

TEST_CASE("A result for which the caller's device has no room fails that call alone") {
  need_device();
  const Settled group(2);
  make_memory_scarce(true);
  CHECK_FAILS(rpc::rpc_sync<&make_pending>(1, 1.0, large(), device(0)), rpc::ProtocolError,
              "worker1", device(0).str(), "out of memory");
  CHECK(holds(rpc::rpc_sync<&make_pending>(1, 2.0, 5, device(0)), 2));
  make_memory_scarce(false);
  CHECK(holds(rpc::rpc_sync<&make_pending>(1, 3.0, large(), device(0)), 3));
}

TEST_CASE("A sender that dies with work still queued leaves no stream of its receiver waiting") {
  need_device();
  Settled group(3);
  const uint64_t sent = stats_of(1).traffic.device_bytes;
  rpc::rpc_sync<&send_behind_endless_work>(1);
  // A channel that had been given the tensor would have tied this worker's stream to the sender's.
  CHECK(stats_of(1).traffic.device_bytes == sent);
  group.kill(1);
  check_device_goes_on();
  CHECK(consumed == 0);
}

TEST_CASE("A peer that is killed during transfers fails their calls, and the device goes on") {
  need_device();
  Settled group(3);
  const at::Tensor x = pending(5, large(), device(0));
  const auto echo = [&] { return rpc::rpc_async<&identity>(1, x); };
  // Three round trips are always under way, so the death meets tensors in both directions.
  std::deque echoes{echo(), echo(), echo()};
  const auto go_on = [&] {
    const at::Tensor back = echoes.front().get();
    CHECK(holds(back, 5));
    echoes.pop_front();
    echoes.push_back(echo());
  };
  go_on();
  group.kill(1);
  const auto go_on_until_error = [&] {
    for (int i = 0; i < 4; ++i) {
      go_on();
    }
  };
  CHECK_FAILS(go_on_until_error(), rpc::PeerLostError, "worker1");
  check_device_goes_on();
}

#if TENSORCALL_WITH_TENSORPIPE
TEST_CASE("An exception in a channel is an error for the caller, and its worker goes on",
          "[once]") {
  need_simulated_device();
  // This picks the channel that, like CUDA's cuda_ipc, has no thread of its own.
  Settled group(3, [](Setup& worker) {
    serve(worker);
    worker.options.same_host_shortcuts = false;
  });
  group.expect_loss();
  {
    const ChannelFault fault(
        GENERATE(ChannelFault::Where::Sending, ChannelFault::Where::Receiving));
    CHECK_FAILS(rpc::rpc_sync<&identity>({1, kPatience}, pending(1, 5, device(0))),
                rpc::PeerLostError, "worker1");
  }
  // Both directions would have agreed on the failed channel within these calls.
  for (int i = 0; i < 50; ++i) {
    CHECK(holds(rpc::rpc_sync<&identity>(2, pending(i, 5, device(0))), i));
  }
  CHECK(stats_of(2).traffic.device_bytes == 0);
}
#endif

TEST_CASE("A call to a worker whose GPU has failed ends in an error before its timeout") {
  need_real_gpu();
  Settled group(3);
  REQUIRE(rpc::rpc_sync<&ruin_gpu>(1));
  const auto call =
      rpc::rpc_async<&arrives_with>({1, 2 * kPatience}, pending(1, 5, device(0)), 1.0);
  CHECK(eventually([&] { return call.done(); }));
  CHECK_THROWS_AS(call.get(), rpc::Error);
  check_device_goes_on();
  group.kill(1);
}

TEST_CASE("Staging pins a bounded amount of memory, and goes on without", "[once]") {
  need_device();
  rpc::detail::use_device(device(0));
  const auto is_pinned = [](const c10::Storage& block) {
    return at::globalContext().isPinnedPtr(block.data(), device(0).type());
  };
  // Whatever earlier tests have pinned, this takes all of it that could serve the call below.
  std::vector<c10::Storage> held;
  size_t pinned = 0;
  while (is_pinned(held.emplace_back(rpc::detail::staging_memory(4 * kMiB, device(0).type())))) {
    pinned += held.back().nbytes();
    REQUIRE(pinned <= rpc::detail::kMostPinnedBytes);
  }
  REQUIRE(pinned > 0);

  LocalCluster workers(2, [](Setup& worker) {
    serve_worker0s_device(worker);
    worker.options.device_channels = false;
  });
  CHECK(holds(workers[0].rpc_sync<&identity>(1, pending(7, kMiB, device(0))), 7));
  held.clear();
  CHECK(is_pinned(rpc::detail::staging_memory(4 * kMiB, device(0).type())));
}

TEST_CASE("Handlers that wait do not each keep a cuBLAS workspace", "[once]") {
  need_real_gpu();
  const ProcessCluster cluster(2, serve);
  const Gate gate = Gate::make();
  std::vector<rpc::Future<void>> calls;
  const auto bytes_with_waiting = [&](int64_t handlers) {
    while (std::ssize(calls) < handlers) {
      calls.push_back(rpc::rpc_async<&multiply_and_wait>(1, gate));
      REQUIRE(reached(1, gate, std::ssize(calls)));
    }
    return rpc::rpc_sync<&gpu_bytes_in_use>(1);
  };
  const int64_t with_few = bytes_with_waiting(20);
  // A workspace takes 8 MiB or more, and each handler's matrix 16 KiB.
  CHECK(bytes_with_waiting(80) - with_few < 64 * kMiB);
  rpc::rpc_sync<&open_gate>(1, gate);
  rpc::wait_all(calls);
}

}  // namespace
}  // namespace faults
