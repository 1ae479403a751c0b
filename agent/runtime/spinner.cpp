#include <algorithm>
#include <thread>
#include <utility>

#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/runtime/spinner.h>
#include <tensorcall/base/cpu_quota.h>
#include <tensorcall/base/time.h>

namespace tensorcall::detail {
namespace {

// Longer than two threads take to wake, so that a sleeping pair of workers can get back to
// spinning.
constexpr Duration kSpinBudget{200};
constexpr Duration kPatientSpinBudget{5000};
// A yield that takes this long went to a thread that computes, which a sleeper would have
// preempted.
constexpr Duration kCoreTaken{1000};
// A shorter one went round other workers that spin too, and cost this thread no more than this.
constexpr Duration kMostCostOfYield{25};
constexpr int kMostSkipsWhenSlow = 32;
constexpr int kMostSkipsWhenCrowded = 1024;

/// A spinning thread yields, so on a core that others want it costs them little. But it uses up a
/// cgroup's quota on any idle core, and the whole group is then stopped for the rest of the period.
bool has_time_to_spin() {
  constexpr int kCoresForBothEnds = 2;
  const std::optional<double> quota = cpu_quota();
  return !quota || *quota >= std::min(usable_cores(), kCoresForBothEnds);
}

}  // namespace

bool Spinner::spin_until(c10::function_ref<bool()> ready, Deadline deadline) {
  if (static const bool may_spin = has_time_to_spin(); !may_spin) {
    return false;
  }
  if (skips_left_.load(std::memory_order_relaxed) > 0) {
    skips_left_.fetch_sub(1, std::memory_order_relaxed);
    return false;
  }
  if (busy_.exchange(true, std::memory_order_acquire)) {
    return false;
  }
  const auto release =
      c10::make_scope_exit([this] { busy_.store(false, std::memory_order_release); });

  const Duration budget =
      patience_.load(std::memory_order_relaxed) > 0 ? kPatientSpinBudget : kSpinBudget;
  bool is_crowded = false;
  Clock::time_point last = Clock::now();
  Clock::duration spent{};
  transport_.begin_polling();
  try {
    for (transport_.poll(); !ready() && spent < budget && last < deadline; transport_.poll()) {
      std::this_thread::yield();  // The thread that must answer may be waiting for this core.
      const Clock::time_point now = Clock::now();
      const Clock::duration round = now - std::exchange(last, now);
      is_crowded = round >= kCoreTaken;
      spent += is_crowded ? round : std::min<Clock::duration>(round, kMostCostOfYield);
    }
  } catch (...) {
    transport_.end_polling();  // Otherwise the transport's own thread would never receive again.
    throw;
  }
  transport_.end_polling();

  if (spent < budget) {
    const int penalty = penalty_.load(std::memory_order_relaxed);
    penalty_.store(penalty - (penalty + 7) / 8, std::memory_order_relaxed);
  } else {
    back_off(is_crowded ? kMostSkipsWhenCrowded : kMostSkipsWhenSlow);
  }
  return ready();
}

void Spinner::back_off(int most_skips) {
  const int penalty = penalty_.load(std::memory_order_relaxed);
  skips_left_.store(std::min(penalty, most_skips), std::memory_order_relaxed);
  penalty_.store(std::min(2 * penalty + 1, most_skips), std::memory_order_relaxed);
}

}  // namespace tensorcall::detail
