#include <numeric>

#include <tensorcall/agent/calls/histogram.h>

namespace tensorcall::detail {

void Histogram::merge(const Histogram& other) {
  for (size_t bucket = 0; bucket < kBuckets; ++bucket) {
    counts_[bucket] += other.counts_[bucket];
  }
  max_ = std::max(max_, other.max_);
  total_ += other.total_;
}

std::chrono::nanoseconds Histogram::middle_of(size_t bucket) {
  const size_t shift = std::max<size_t>(bucket / kSteps, 1) - 1;
  const uint64_t halves = 2 * (bucket - shift * kSteps) + 1;
  return std::chrono::nanoseconds(halves << (shift + kUnitBits - 1));
}

Latency Histogram::summary() const {
  const uint64_t count = std::accumulate(counts_.begin(), counts_.end(), uint64_t{0});
  const auto percentile = [&](uint64_t percent) {
    const uint64_t wanted = (count * percent + 99) / 100;
    size_t bucket = 0;
    for (uint64_t seen = counts_[0]; seen < wanted;) {
      seen += counts_[++bucket];
    }
    return wanted == count ? max_ : std::min(middle_of(bucket), max_);
  };
  return {percentile(50), percentile(90), percentile(99), max_, total_};
}

}  // namespace tensorcall::detail
