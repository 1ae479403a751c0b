#pragma once

#include <chrono>
#include <cstdint>
#include <random>

namespace tensorcall::test {

/// Draws the same numbers from a seed with every standard library, which distributions do not.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t next() { return engine_(); }
  int below(int64_t limit) { return static_cast<int>(engine_() % static_cast<uint64_t>(limit)); }
  /// Is never true for 0.
  bool one_in(int count) { return count > 0 && below(count) == 0; }
  std::chrono::microseconds up_to(std::chrono::microseconds most) {
    return std::chrono::microseconds(below(most.count() + 1));
  }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

 private:
  std::mt19937_64 engine_;
};

/// Adds a value to a hash of all that has happened in a run.
inline void fold(uint64_t& fingerprint, uint64_t value) {
  fingerprint = (fingerprint ^ (fingerprint >> 29U) ^ value) * 0x9e3779b97f4a7c15U;
}

}  // namespace tensorcall::test
