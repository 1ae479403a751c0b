#pragma once

#include "support/probes.h"

namespace tensorcall::test {

/// Keeps a sum, and has a method that holds the object until a gate opens.
class Sleeper {
 public:
  int64_t after(Gate gate, int64_t value) {
    wait_at(gate);
    return total_ += value;
  }
  int64_t add(int64_t value) { return total_ += value; }

 private:
  int64_t total_ = 0;
};

}  // namespace tensorcall::test
