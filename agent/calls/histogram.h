#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include <tensorcall/agent/runtime/stats.h>

namespace tensorcall::detail {

/// Lengths of time, counted in buckets of which eight make a doubling. One thread at a time.
class Histogram {
 public:
  void add(std::chrono::nanoseconds time) {
    ++counts_[bucket_of(time)];
    max_ = std::max(max_, time);
    total_ += time;
  }
  void merge(const Histogram& other);
  Latency summary() const;

 private:
  static constexpr int kUnitBits = 5;  // 32 ns.
  static constexpr int kStepBits = 3;
  static constexpr size_t kSteps = 1U << kStepBits;
  static constexpr size_t kBuckets = 41 * kSteps;  // Up to three days.

  static size_t bucket_of(std::chrono::nanoseconds time) {
    const auto units = static_cast<uint64_t>(std::max<int64_t>(time.count(), 0)) >> kUnitBits;
    const auto shift = static_cast<size_t>(std::bit_width(units >> (kStepBits + 1)));
    return std::min<size_t>(shift * kSteps + (units >> shift), kBuckets - 1);
  }
  static std::chrono::nanoseconds middle_of(size_t bucket);

  std::array<uint64_t, kBuckets> counts_{};
  std::chrono::nanoseconds max_{};
  std::chrono::nanoseconds total_{};
};

}  // namespace tensorcall::detail
