#include "support/probes.h"

#include <atomic>
#include <map>
#include <mutex>

namespace tensorcall::test {
namespace {

struct GateState {
  Promise<void> opening;
  std::atomic<int64_t> arrivals = 0;
};

GateState& state_of(Gate gate) {
  static std::mutex mutex;
  // Never destroyed, or an exit would fail the calls that wait at a gate.
  static auto& gates = *new std::map<int64_t, GateState>;
  const std::scoped_lock lock(mutex);
  return gates[gate.id];
}

std::atomic<int64_t> tracked_count = 0;

}  // namespace

void add_probes(Setup& worker) {
  worker.registry.add<&sum, &own_name, &fail_with, &own_stats>()
      .add<&open_gate, &arrivals, &pass_later, &wait_at, &occupy, &value_after>()
      .add<&Tracked::value, &live_objects>()
      .add_constructor<Tracked, int64_t>();
}

int64_t sum(int64_t a, int64_t b) {
  return a + b;
}

std::string own_name() {
  return get_worker_info().name;
}

int64_t fail_with(const std::string& text) {
  throw std::out_of_range(text);
}

Stats own_stats() {
  return current_agent().stats();
}

Gate Gate::make() {
  static std::atomic<int64_t> made = 0;
  return {++made};
}

void open_gate(Gate gate) {
  state_of(gate).opening.set_value();
}

int64_t arrivals(Gate gate) {
  return state_of(gate).arrivals;
}

Future<void> pass_later(Gate gate) {
  GateState& state = state_of(gate);
  ++state.arrivals;
  return state.opening.get_future();
}

void wait_at(Gate gate) {
  if (!pass_later(gate).wait_for(kPatience)) {
    throw std::runtime_error("the gate never opened");
  }
}

void occupy(Gate gate) {
  if (!eventually([opening = pass_later(gate)] { return opening.done(); })) {
    throw std::runtime_error("the gate never opened");
  }
}

int64_t value_after(Gate gate, int64_t value) {
  wait_at(gate);
  return value;
}

Tracked::Tracked(int64_t value) : value_(value) {
  ++tracked_count;
}

Tracked::~Tracked() {
  --tracked_count;
}

int64_t live_objects() {
  return tracked_count;
}

bool all_references_end() {
  return eventually([] {
    return std::ranges::all_of(get_workers(), [](const WorkerInfo& worker) {
      const Stats stats = stats_of(worker.rank);
      return stats.owned_rrefs == 0 && stats.held_rrefs == 0 &&
             rpc_sync<&live_objects>(worker) == 0;
    });
  });
}

}  // namespace tensorcall::test
