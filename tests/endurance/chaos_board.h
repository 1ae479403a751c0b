// Shared memory through which the chaos run steers and watches its workers, so that it does not
// depend on the connections that it breaks.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "support/process.h"

namespace tensorcall::test::chaos {

inline constexpr int kWorkers = 4;
inline constexpr int kThreads = 2;

enum class Order : uint8_t { Work, Rest, Leave };
enum class Job : uint8_t {
  SmallCall,
  LargeCall,
  NestedCall,
  PassReference,
  KeepReference,
  Backward
};
inline constexpr std::array kJobNames{"small calls",       "large calls",     "nested calls",
                                      "passed references", "kept references", "backward passes"};

using Counter = std::atomic<int64_t>;

struct Slot {
  // The conductor writes these.
  /// Counts the starts under this name.
  Counter life;
  std::atomic<Order> order;

  // The worker writes these.
  /// The life of each worker that last answered this one.
  std::array<Counter, kWorkers> reached;
  /// Whether `get_workers` has each.
  std::array<std::atomic<bool>, kWorkers> lists;
  /// How many jobs each thread has ended.
  std::array<Counter, kThreads> jobs;
  Counter resting_threads;
  /// Counts the updates of the three below.
  Counter reports;
  /// The sum of the agent's counters and the live objects.
  Counter leftovers;
  Counter threads;
  Counter descriptors;
};

struct Board {
  /// Even while every worker can reach every other. A job that sees one even value at its start and
  /// its end must succeed.
  Counter era;
  std::array<Counter, kJobNames.size()> succeeded;
  Counter failed_in_a_fault;
  std::array<Slot, kWorkers> slots;
};

/// Maps the board in the memory file with this descriptor.
Board& map_board(int descriptor);

inline std::string name_of(int worker) {
  return "worker" + std::to_string(worker);
}

/// A worker's process. Its arguments: the board's descriptor, its index, the seed, the init method,
/// the heartbeat timeout in ms, and its network namespace or "".
int run_worker(const Process::Arguments& arguments);

}  // namespace tensorcall::test::chaos
