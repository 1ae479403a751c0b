// Long runs that end in a verdict. Each prints its figures, and throws if it misses its target.
#pragma once

#include <cstdint>

#include "support/expect.h"
#include "support/patience.h"

namespace tensorcall::test {

struct ChaosPlan {
  int faults = 200;
  uint64_t seed = 1;
  int heartbeat_timeout_ms = 1000;
  /// The workers run on the hosts of examples/cluster/namespaces.sh, and are cut off too.
  bool on_hosts = false;
};
void run_chaos(const ChaosPlan& plan);

struct SoakPlan {
  int64_t calls = 10'000'000;
  int64_t references = 1'000'000;
};
void run_soak(const SoakPlan& plan);

struct FloodPlan {
  /// Bytes that each kind of flood offers.
  int64_t mebibytes = 1024;
  int64_t window_mebibytes = 16;
};
void run_flood(const FloodPlan& plan);

/// What this process takes from the system.
struct Usage {
  /// Resident memory that no file backs. libtorch's code would only hide its growth.
  int64_t memory_kib;
  /// The most that has been resident, code included, since `reset_peak`.
  int64_t peak_kib;
  /// What RLIMIT_DATA counts.
  int64_t data_kib;
  int64_t threads;
  int64_t descriptors;
};
Usage own_usage();
void reset_peak();

}  // namespace tensorcall::test
