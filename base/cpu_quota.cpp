#include <algorithm>
#include <atomic>
#include <cstdint>
#include <fstream>
#include <sched.h>
#include <thread>
#include <unistd.h>

#include <tensorcall/base/cpu_quota.h>

namespace tensorcall::detail {
namespace {

/// A cgroup with no limit has "max" in version 2, and -1 in version 1.
std::optional<double> quota_of_cgroup(const std::string& folder, bool is_version_2) {
  int64_t time = 0;
  int64_t period = 0;
  if (is_version_2) {
    std::ifstream(folder + "/cpu.max") >> time >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> time;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return time > 0 && period > 0
             ? std::optional(static_cast<double>(time) / static_cast<double>(period))
             : std::nullopt;
}

}  // namespace

std::optional<double> cpu_quota(const std::string& root) {
  std::optional<double> least;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    // The limits of all ancestors hold too, and a container may have its own group at the top.
    const std::string top = root + (is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    for (size_t end = path.size(); end != std::string::npos;
         end = end == 0 ? std::string::npos : path.rfind('/', end - 1)) {
      if (const auto quota = quota_of_cgroup(top + path.substr(0, end), is_version_2)) {
        least = std::min(least.value_or(*quota), *quota);
      }
    }
  }
  return least;
}

int usable_cores() {
  cpu_set_t mask{};
  return ::sched_getaffinity(::getpid(), sizeof mask, &mask) == 0
             ? CPU_COUNT(&mask)
             : static_cast<int>(std::thread::hardware_concurrency());
}

bool has_time_to_spin() {
  // A guarded static would be locked for ever in a child that was forked while it was being set.
  enum class Answer : uint8_t { Unknown, Yes, No };
  static constinit std::atomic<Answer> answer = Answer::Unknown;
  if (answer == Answer::Unknown) {
    constexpr int kCoresForBothEnds = 2;
    const std::optional<double> quota = cpu_quota();
    answer =
        !quota || *quota >= std::min(usable_cores(), kCoresForBothEnds) ? Answer::Yes : Answer::No;
  }
  return answer == Answer::Yes;
}

}  // namespace tensorcall::detail
