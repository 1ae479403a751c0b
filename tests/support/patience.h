#pragma once

#include <chrono>
#include <thread>

namespace tensorcall::test {

namespace rpc = ::tensorcall;
using namespace std::chrono_literals;

/// How long a test waits for what should come at once. Only a failure, or a crowded machine, uses
/// much of it.
inline constexpr std::chrono::seconds kPatience = 30s;

/// Polls until the condition holds, and returns whether it did in time.
template <class F>
[[nodiscard]] bool eventually(F condition, std::chrono::milliseconds limit = kPatience) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() >= deadline) {
      return false;
    }
    std::this_thread::sleep_for(2ms);
  }
  return true;
}

}  // namespace tensorcall::test
