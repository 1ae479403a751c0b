// One worker calls as fast as it can into a handler that is slow, while both are under a memory
// cap.

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <malloc.h>
#include <sys/resource.h>

#include <ATen/ops/full.h>

#include <tensorcall/rpc/rpc.h>

#include "endurance/endurance.h"
#include "support/cluster.h"

namespace tensorcall::test {
namespace flood {

constexpr int64_t kMebibyte = int64_t{1} << 20U;
constexpr int64_t kPoolBytes = 8 * kMebibyte;
constexpr const char* kWindowVariable = "ENDURANCE_WINDOW_BYTES";

/// The three windows and the idle buffers.
int64_t bound_kib(int64_t window_bytes) {
  return (3 * window_bytes + kPoolBytes) / 1024;
}

struct Kind {
  const char* name;
  int64_t call_bytes;
  int64_t reply_bytes;
  int64_t handler_microseconds;
};
constexpr std::array kKinds{
    Kind{"calls of 4 KiB", 4096, 0, 20}, Kind{"calls of 60 KiB", 60 << 10U, 0, 200},
    Kind{"calls of 1 MiB", kMebibyte, 0, 2000}, Kind{"replies of 1 MiB", 1, kMebibyte, 2000}};

at::Tensor filled(int64_t bytes, int64_t number) {
  return at::full({bytes}, number % 251, at::kByte);
}

bool is_filled(const at::Tensor& tensor, int64_t number) {
  const auto* bytes = static_cast<const uint8_t*>(tensor.const_data_ptr());
  return tensor.numel() == 0 ||
         (bytes[0] == number % 251 && bytes[tensor.numel() - 1] == number % 251);
}

at::Tensor digest(const at::Tensor& load, int64_t number, int64_t reply_bytes, int64_t delay) {
  std::this_thread::sleep_for(std::chrono::microseconds(delay));
  expect(is_filled(load, number), "a call's tensor is wrong");
  return filled(reply_bytes, number);
}

/// From here on, an allocation fails once it would take this process `room_kib` further.
Usage cap_memory(int64_t room_kib) {
  reset_peak();
  const Usage usage = own_usage();
  rlimit cap{};
  ::getrlimit(RLIMIT_DATA, &cap);
  cap.rlim_cur = static_cast<rlim_t>(usage.data_kib + room_kib) * 1024;
  expect(::setrlimit(RLIMIT_DATA, &cap) == 0, "cannot set the memory cap");
  return usage;
}

void serve(Setup& worker) {
  // Left to itself, glibc raises this, and then keeps as many freed tensors as timing has
  // scattered.
  ::mallopt(M_MMAP_THRESHOLD, 128 << 10);  // NOLINT(concurrency-mt-unsafe): there is one thread.
  worker.registry.add<&digest, &cap_memory, &own_usage>();
  worker.options.num_worker_threads = 1;
  worker.options.buffer_pool_bytes = kPoolBytes;
  worker.options.limits.max_queued_bytes = std::stoull(detail::env_string(kWindowVariable).value());
}

/// Returns the most calls that were under way at once.
int64_t pour(const Kind& kind, int64_t calls) {
  struct Tally {
    std::atomic<int64_t> ended;
    std::atomic<int64_t> right;
  };
  const auto tally = std::make_shared<Tally>();
  int64_t most = 0;
  for (int64_t number = 0; number < calls; ++number) {
    rpc_async<&digest>(1, filled(kind.call_bytes, number), number, kind.reply_bytes,
                       kind.handler_microseconds)
        .then([tally, number](const Future<at::Tensor>& reply) {
          try {
            tally->right += is_filled(reply.get(), number) ? 1 : 0;
          } catch (const Error& error) {
            std::cerr << error.what() << '\n';
          }
          ++tally->ended;
        });
    most = std::max(most, number + 1 - tally->ended);
  }
  expect(eventually([&] { return tally->ended == calls; }, 4 * kPatience), "calls never ended");
  expect(tally->right == calls, "a call failed, or its reply was wrong");
  return most;
}

}  // namespace flood

void run_flood(const FloodPlan& plan) {
  const int64_t window = plan.window_mebibytes * flood::kMebibyte;
  const int64_t bound = flood::bound_kib(window);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread so far.
  ::setenv(flood::kWindowVariable, std::to_string(window).c_str(), 1);
  ProcessCluster cluster(2, flood::serve);
  for (const flood::Kind& kind : flood::kKinds) {
    flood::pour(kind, 2);  // Opens the pipe and starts its threads.
  }
  // The cap counts address space, of which a thread's stack and an aligned buffer have some to
  // spare.
  const int64_t cap = 2 * bound;
  const Usage receiver = rpc_sync<&flood::cap_memory>(1, cap);
  const Usage sender = flood::cap_memory(cap);
  std::cout << "Each worker may grow by " << bound / 1024 << " MiB, under a cap of " << cap / 1024
            << " MiB more than it has.\n";

  for (const flood::Kind& kind : flood::kKinds) {
    const int64_t calls =
        plan.mebibytes * flood::kMebibyte / std::max(kind.call_bytes, kind.reply_bytes);
    const int64_t most = flood::pour(kind, calls);
    const int64_t sender_growth = own_usage().peak_kib - sender.peak_kib;
    const int64_t receiver_growth = rpc_sync<&own_usage>(1).peak_kib - receiver.peak_kib;
    std::cout << calls << ' ' << kind.name << ", at most " << most
              << " under way. Peak growth so far: caller " << sender_growth / 1024
              << " MiB, callee " << receiver_growth / 1024 << " MiB\n";
    expect(std::max(sender_growth, receiver_growth) <= bound, "a worker passed the bound");
  }
  cluster.finish();
}

}  // namespace tensorcall::test
