// Handlers that let a test steer and watch its workers. The library is tensorcall_test_probes.
#pragma once

#include <cstdint>
#include <string>

#include "support/support.h"

namespace tensorcall::test {

/// Registers every handler in this file.
void add_probes(Setup& worker);

int64_t sum(int64_t a, int64_t b);
std::string own_name();
/// Throws std::out_of_range with this text.
int64_t fail_with(const std::string& text);
Stats own_stats();
inline Stats stats_of(int rank) {
  return rpc_sync<&own_stats>(rank);
}

/// Where handlers wait until the test lets them go. Each process has its own state for a gate.
struct Gate {
  static Gate make();
  int64_t id;
};

void open_gate(Gate gate);
/// How many have come to the gate so far.
int64_t arrivals(Gate gate);
/// Arrives, and returns a future of the gate's opening.
Future<void> pass_later(Gate gate);
/// Arrives, and waits on that future.
void wait_at(Gate gate);
/// Arrives, and keeps its thread busy, as far as the library can tell, until the gate opens.
void occupy(Gate gate);
/// Waits at the gate, then returns the value.
int64_t value_after(Gate gate, int64_t value);

/// Whether that many come to the gate on a worker in time.
[[nodiscard]] inline bool reached(int rank, Gate gate, int64_t count = 1) {
  return eventually([&] { return rpc_sync<&arrivals>(rank, gate) == count; });
}

/// The same in this process, with no call.
[[nodiscard]] inline bool reached_here(Gate gate, int64_t count = 1) {
  return eventually([&] { return arrivals(gate) == count; });
}

/// An object that has no codec, and whose life can be watched.
class Tracked {
 public:
  explicit Tracked(int64_t value);
  Tracked(const Tracked&) = delete;
  Tracked& operator=(const Tracked&) = delete;
  ~Tracked();

  int64_t value() const { return value_; }

 private:
  int64_t value_;
};

/// How many Tracked objects this process has.
int64_t live_objects();

/// Whether the workers of the current agent's group come to own and hold no reference.
[[nodiscard]] bool all_references_end();

}  // namespace tensorcall::test
