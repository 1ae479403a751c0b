// Handlers that let a test steer and watch its workers, and ways to make one call in every form.
// The library is tensorcall_test_probes.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>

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

/// What a worker has sent beside its links.
inline uint64_t bulk_bytes(const Stats& stats) {
  return stats.traffic.pipe_bytes + stats.traffic.direct_bytes;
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

enum class Form : uint8_t { Sync, Async, Remote };
inline constexpr std::array kForms{Form::Sync, Form::Async, Form::Remote};

template <auto F, class... Args>
detail::ResultOf<F> call(Form form, const Target& target, const Args&... arguments) {
  if (form == Form::Sync) {
    return rpc_sync<F>(target, arguments...);
  }
  return form == Form::Async ? rpc_async<F>(target, arguments...).get()
                             : remote<F>(target, arguments...).to_here();
}

template <auto Method, class T, class... Args>
detail::ResultOf<Method> call_method(Form form, const RRef<T>& object, const Args&... arguments) {
  if (form == Form::Sync) {
    return object.template rpc_sync<Method>(arguments...);
  }
  return form == Form::Async ? object.template rpc_async<Method>(arguments...).get()
                             : object.template remote<Method>(arguments...).to_here();
}

/// Whether this run is on the ProcessGroup backend, which has no links or pipes.
bool uses_process_group();

/// Whether small calls go through TensorPipe too in this run.
inline bool pipes_everything() {
  return detail::env_flag("TENSORCALL_PIPE_EVERYTHING").value_or(false);
}

}  // namespace tensorcall::test

/// Repeats the test for each form of call.
#define ANY_FORM GENERATE(Catch::Generators::from_range(::tensorcall::test::kForms))
/// Repeats the test with the caller itself and with a peer as the target, which is rule CALL-3.
#define SELF_OR_PEER GENERATE(0, 1)
