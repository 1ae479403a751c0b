#pragma once

#include <functional>
#include <future>
#include <vector>

namespace tensorcall::test {

/// Starts `action(0)` to `action(count - 1)`, each on a thread of its own, where Catch2's checks do
/// not work.
inline std::vector<std::future<void>> start_threads(int count,
                                                    const std::function<void(int)>& action) {
  std::vector<std::future<void>> runs;
  runs.reserve(count);
  for (int index = 0; index < count; ++index) {
    runs.push_back(std::async(std::launch::async, action, index));
  }
  return runs;
}

/// The same, and once all have ended, throws the error of the lowest index that had one.
inline void in_parallel(int count, const std::function<void(int)>& action) {
  for (auto& run : start_threads(count, action)) {
    run.get();
  }
}

}  // namespace tensorcall::test
