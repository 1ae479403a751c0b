#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <tensorcall/agent/runtime/worker.h>
#include <tensorcall/transport/path.h>

namespace tensorcall {

/// How long calls took, since the worker started. A percentile is off by at most 7%, or 16 ns.
struct Latency {
  std::chrono::nanoseconds p50 = {};
  std::chrono::nanoseconds p90 = {};
  std::chrono::nanoseconds p99 = {};
  std::chrono::nanoseconds max = {};
  std::chrono::nanoseconds total = {};
};

/// Calls that a worker made, from their start to their reply, or calls that it handled, from their
/// arrival until they were answered.
struct CallStats {
  /// This counts the calls that are over. The errors, bytes and times are theirs.
  uint64_t calls = 0;
  uint64_t errors = 0;
  uint64_t bytes_sent = 0;
  uint64_t bytes_received = 0;
  /// This counts the calls that are not over.
  uint64_t in_flight = 0;
  /// This counts the handled calls that still wait for a thread or for their object's turn.
  uint64_t queued = 0;
  Latency latency = {};
  /// The part of `latency.total` that handled calls spent queued.
  std::chrono::nanoseconds time_queued = {};
};

/// A function, a method, a constructor, "to_here" or "barrier". Calls of what is not registered
/// are handled as "(unknown)".
struct FunctionStats {
  std::string name;
  CallStats made = {};
  CallStats handled = {};
};

struct PeerStats {
  /// Peers that have gone from a dynamic group share one entry, named "(gone)" and of rank -1.
  WorkerInfo worker;
  Path path = {};
  /// Calls to it, and from it.
  CallStats made = {};
  CallStats handled = {};
};

enum class CallState : uint8_t {
  /// Made here, and not answered yet.
  Sent,
  /// Arrived, and waiting for a thread or for its object's turn.
  Queued,
  /// Its handler has started, and the result is not there yet.
  Running,
};

struct CallInFlight {
  /// "backward" for a worker's part in a backward pass.
  std::string function;
  /// The callee of one that was sent, and otherwise the caller.
  std::string peer;
  CallState state = CallState::Sent;
  /// Since it was made, or arrived.
  Duration age = {};
};

/// A queue, on the worker where it lives.
struct QueueStats {
  /// The name under which this worker has published it, or else "#" and a number.
  std::string name;
  size_t capacity = 0;
  size_t size = 0;
  /// Calls that wait for room, and for an item.
  size_t waiting_pushes = 0;
  size_t waiting_pops = 0;
  bool closed = false;
};

/// A worker's counters at one moment.
struct Stats {
  /// Calls made here that have no reply yet.
  size_t pending_calls = 0;
  /// Values that live here behind references.
  size_t owned_rrefs = 0;
  /// References held here, to anyone's values. Copies of one RRef count once.
  size_t held_rrefs = 0;
  size_t autograd_contexts = 0;
  /// How many handlers may run at once.
  int num_worker_threads = 0;
  /// The pool's threads, those that wait or sleep included.
  int live_threads = 0;
  Traffic traffic;
  /// Whose these are.
  WorkerInfo worker = {};
  /// The pool's threads that run a task, and do not wait on a future.
  int busy_threads = 0;
  /// Handlers and continuations that wait for one of the pool's threads.
  size_t queued_tasks = 0;
  /// These are sorted by name.
  std::vector<FunctionStats> functions = {};
  /// These are sorted by rank, and include this worker.
  std::vector<PeerStats> peers = {};
  /// Oldest first: up to 16 in each state.
  std::vector<CallInFlight> oldest_calls = {};
  /// Streams that this worker produces for a reader who has not dropped them or read to their end.
  size_t open_streams = 0;
  /// These are oldest first.
  std::vector<QueueStats> queues = {};
  /// What this worker has published, sorted.
  std::vector<std::string> names = {};
};

}  // namespace tensorcall
