#include <algorithm>
#include <thread>
#include <utility>

#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/runtime/spinner.h>
#include <tensorcall/base/cpu_quota.h>
#include <tensorcall/base/time.h>
#include <tensorcall/transport/bulk/manifest.h>

namespace tensorcall::detail {
namespace {

// Longer than two threads take to wake, so that a sleeping pair of workers can get back to
// spinning.
constexpr Duration kSpinBudget{200};
constexpr Duration kPatientSpinBudget{5000};
// A yield that did not find its core taken went round other workers that spin too, and cost this
// thread no more than this.
constexpr Duration kMostCostOfYield{25};
// A yield that is over sooner has let no other thread run. Even that takes as long as a message's
// way through a ring, so a thread that has a core to itself polls this often between two.
constexpr std::chrono::nanoseconds kEmptyYield{1500};
constexpr int kPollsPerYield = 48;
constexpr Clock::duration kEarnedByCall = Duration(2);
constexpr uint64_t kBytesPerMicrosecond = 4096;
constexpr Clock::duration kMostEarned = Duration(1000);
// This much shows a burst, which is worth a try even if the last ones have failed.
constexpr Duration kEarnedByBurst{128};
constexpr int kMostSkipsWhenSlow = 32;
constexpr int kMostSkipsWhenCrowded = 1024;

}  // namespace

void Spinner::note_call(uint64_t bytes) {
  if (bytes > kMostPromptBulkBytes) {
    // Other threads move it, and the kernel would put them together on a core that does not spin.
    earned_.store({}, std::memory_order_relaxed);
    skips_left_.store(std::max(skips_left_.load(std::memory_order_relaxed), 1),
                      std::memory_order_relaxed);
    return;
  }
  const Clock::duration earned = kEarnedByCall + Duration(bytes / kBytesPerMicrosecond);
  earned_.store(std::min(earned_.load(std::memory_order_relaxed) + earned, kMostEarned),
                std::memory_order_relaxed);
}

bool Spinner::spin_until(c10::function_ref<bool()> ready, Deadline deadline) {
  if (!has_time_to_spin()) {
    return false;
  }
  const Clock::duration earned = earned_.load(std::memory_order_relaxed);
  if (const int skips = skips_left_.load(std::memory_order_relaxed);
      skips > (earned >= kEarnedByBurst ? kMostSkipsWhenSlow : 0)) {
    earned_.store({}, std::memory_order_relaxed);
    skips_left_.fetch_sub(1, std::memory_order_relaxed);
    return false;
  }
  if (busy_.exchange(true, std::memory_order_acquire)) {
    return false;
  }
  const auto release =
      c10::make_scope_exit([this] { busy_.store(false, std::memory_order_release); });

  const Clock::duration budget =
      patience_.load(std::memory_order_relaxed) > 0 ? kPatientSpinBudget : kSpinBudget + earned;
  bool is_crowded = false;
  Clock::time_point last = Clock::now();
  Clock::duration spent{};
  transport_.begin_polling();
  try {
    for (transport_.poll(); !ready() && spent < budget && last < deadline; transport_.poll()) {
      for (int polls = has_core_ ? kPollsPerYield : 0; polls > 0 && !ready(); --polls) {
        transport_.poll();
      }
      if (ready()) {
        break;
      }
      const Clock::time_point polled = Clock::now();
      std::this_thread::yield();  // The thread that must answer may be waiting for this core.
      const Clock::time_point now = Clock::now();
      const Clock::duration round = now - std::exchange(last, now);
      has_core_ = now - polled < kEmptyYield;
      is_crowded = now - polled >= kCoreTaken;
      spent += is_crowded ? round : std::min<Clock::duration>(round, kMostCostOfYield);
    }
  } catch (...) {
    // Otherwise the transport's own thread would never receive again.
    transport_.end_polling(AfterPolling::Sleep);
    throw;
  }
  transport_.end_polling(ready() ? AfterPolling::Work : AfterPolling::Sleep);

  earned_.store(std::max(earned - spent, Clock::duration()), std::memory_order_relaxed);
  if (spent < budget) {
    skips_left_.store(0, std::memory_order_relaxed);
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
