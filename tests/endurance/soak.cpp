// Three workers make calls and pass references, and must not grow once they are warm.

#include <iomanip>
#include <iostream>

#include <ATen/ops/full.h>

#include <tensorcall/rpc/rpc.h>

#include "endurance/endurance.h"
#include "support/cluster.h"

namespace tensorcall::test {
namespace soak {

constexpr int kWorkers = 3;
constexpr int kPoolThreads = 4;
/// The first stage is the warm-up.
constexpr int kStages = 10;
constexpr int64_t kCallsInFlight = 500;
constexpr int64_t kReferencesInFlight = 100;
constexpr double kAllowedGrowth = 0.05;

int64_t successor(int64_t value) {
  return value + 1;
}

at::Tensor same_tensor(at::Tensor tensor) {
  return tensor;
}

void refuse() {
  throw std::out_of_range("as asked");
}

Future<int64_t> fetch(RRef<int64_t> reference) {
  return reference.to_here_async();
}

/// Keeps a thread of the pool until all of them have started.
void fill_pool() {
  expect(eventually([] { return current_agent().stats().live_threads >= kPoolThreads; }),
         "the pool does not fill");
}

bool holds_nothing() {
  const Stats stats = current_agent().stats();
  return stats.owned_rrefs == 0 && stats.held_rrefs == 0;
}

void serve(Setup& worker) {
  worker.registry
      .add<&successor, &same_tensor, &refuse, &fetch, &fill_pool, &holds_nothing, &own_usage>();
  worker.options.num_worker_threads = kPoolThreads;
}

/// Makes `kCallsInFlight` calls: mostly small and at once, and one of each other kind.
void make_calls(int peer, int64_t first) {
  std::vector<Future<int64_t>> results;
  results.reserve(kCallsInFlight);
  for (int64_t i = 0; i < kCallsInFlight - 4; ++i) {
    results.push_back(rpc_async<&successor>(peer, first + i));
  }
  expect(rpc_sync<&successor>(peer, first) == first + 1, "a call's result is wrong");
  for (const int64_t size : {16, 20'000}) {
    const at::Tensor sent = at::full({size}, first, at::kLong);
    expect(rpc_sync<&same_tensor>(peer, sent).equal(sent), "a tensor came back changed");
  }
  try {
    rpc_sync<&refuse>(peer);
    expect(false, "a handler's error was lost");
  } catch (const RemoteError&) {  // NOLINT(bugprone-empty-catch): it was asked for.
  }
  for (int64_t i = 0; i < std::ssize(results); ++i) {
    expect(results[i].get() == first + i + 1, "a call's result is wrong");
  }
}

/// Each reference is made on one worker, and fetched by another.
void pass_references(int peer, int64_t first) {
  std::vector<Future<int64_t>> results;
  for (int64_t i = 0; i < kReferencesInFlight; ++i) {
    const int64_t value = first + i;
    results.push_back(rpc_async<&fetch>(
        peer, i % 4 == 0 ? make_rref(value + 1) : remote<&successor>(kWorkers - peer, value)));
  }
  for (int64_t i = 0; i < kReferencesInFlight; ++i) {
    expect(results[i].get() == first + i + 1, "a reference's value is wrong");
  }
}

std::vector<Usage> usage_at_rest() {
  std::vector<Usage> usage;
  for (int rank = 0; rank < kWorkers; ++rank) {
    expect(eventually([&] { return rpc_sync<&holds_nothing>(rank); }), "references are left");
  }
  usage.reserve(kWorkers);
  for (int rank = 0; rank < kWorkers; ++rank) {
    usage.push_back(rpc_sync<&own_usage>(rank));
  }
  return usage;
}

void fill_pools() {
  for (int rank = 0; rank < kWorkers; ++rank) {
    std::vector<Future<void>> held;
    held.reserve(kPoolThreads);
    for (int thread = 0; thread < kPoolThreads; ++thread) {
      held.push_back(rpc_async<&fill_pool>(rank));
    }
    wait_all(held);
  }
}

}  // namespace soak

void run_soak(const SoakPlan& plan) {
  ProcessCluster cluster(soak::kWorkers, soak::serve);
  soak::fill_pools();
  const auto start = std::chrono::steady_clock::now();
  int64_t calls = 0;
  int64_t references = 0;
  std::vector<Usage> warm;
  std::vector<Usage> most;
  for (int stage = 1; stage <= soak::kStages; ++stage) {
    for (int peer = 1; calls * soak::kStages < plan.calls * stage; peer = soak::kWorkers - peer) {
      soak::make_calls(peer, std::exchange(calls, calls + soak::kCallsInFlight));
      while (references * plan.calls < plan.references * calls) {
        soak::pass_references(1 + static_cast<int>(references / soak::kReferencesInFlight % 2),
                              references);
        references += soak::kReferencesInFlight;
      }
    }
    const std::vector<Usage> now = soak::usage_at_rest();
    if (stage == 1) {
      warm = most = now;
    }
    std::cout << calls << " calls, " << references << " references; KiB:";
    for (int rank = 0; rank < soak::kWorkers; ++rank) {
      for (const auto field : {&Usage::memory_kib, &Usage::threads, &Usage::descriptors}) {
        most[rank].*field = std::max(most[rank].*field, now[rank].*field);
      }
      std::cout << ' ' << now[rank].memory_kib;
    }
    std::cout << '\n';
  }
  cluster.finish();

  bool steady = true;
  for (int rank = 0; rank < soak::kWorkers; ++rank) {
    const Usage& before = warm[rank];
    const Usage& after = most[rank];
    const double growth =
        static_cast<double>(after.memory_kib) / static_cast<double>(before.memory_kib) - 1;
    std::cout << "worker" << rank << ", warm and at most: " << before.memory_kib << " and "
              << after.memory_kib << " KiB (+" << std::fixed << std::setprecision(2) << 100 * growth
              << "%), " << before.threads << " and " << after.threads << " threads, "
              << before.descriptors << " and " << after.descriptors << " descriptors\n";
    steady = steady && growth < soak::kAllowedGrowth && after.threads == before.threads &&
             after.descriptors == before.descriptors;
  }
  std::cout << "It took " << (std::chrono::steady_clock::now() - start) / 1s << " s.\n";
  expect(steady, "a worker grew after its warm-up");
}

}  // namespace tensorcall::test
