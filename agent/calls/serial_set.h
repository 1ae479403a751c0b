#pragma once

#include <cstdint>
#include <set>

namespace tensorcall::detail {

/// Which of the numbers 1, 2, 3... have been seen. It stays small if they come roughly in order.
class SerialSet {
 public:
  bool contains(uint64_t serial) const { return serial <= all_up_to_ || ahead_.contains(serial); }

  /// Returns whether it is new.
  bool insert(uint64_t serial) {
    if (serial != all_up_to_ + 1) {
      return serial > all_up_to_ && ahead_.insert(serial).second;
    }
    ++all_up_to_;
    while (ahead_.erase(all_up_to_ + 1) != 0) {
      ++all_up_to_;
    }
    return true;
  }

 private:
  uint64_t all_up_to_ = 0;
  std::set<uint64_t> ahead_;
};

}  // namespace tensorcall::detail
