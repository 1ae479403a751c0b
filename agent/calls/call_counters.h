#pragma once

#include <unordered_map>
#include <vector>

#include <tensorcall/agent/calls/histogram.h>
#include <tensorcall/agent/calls/membership.h>
#include <tensorcall/agent/typed/function.h>

namespace tensorcall::detail {

/// Returns what a request counts as until its function is known, and for good if it has none.
const FunctionInfo& unknown_function();

struct ClosedCall {
  const FunctionInfo* function;
  Rank peer;
  bool succeeded = false;
  uint64_t bytes_sent = 0;
  uint64_t bytes_received = 0;
  Clock::duration latency = {};
  Clock::duration time_queued = {};
};

struct OpenCall {
  const FunctionInfo* function;
  Rank peer;
  CallState state;
  Clock::time_point since;
};

/// Adds the oldest of these to `Stats::oldest_calls`.
void add_oldest_calls(std::vector<OpenCall> calls, const Membership& members, Stats& stats);

/// The sums of the calls on one side of a worker. It has no lock: each lives under the one that its
/// owner takes for every call anyway. Only the first call of a function or of a peer allocates.
class CallCounters {
 public:
  enum class Side : uint8_t { Made, Handled };

  CallCounters(Side side, const Membership& members) : side_(side), members_(&members) {}

  void count(const ClosedCall& call);
  /// Frees what was kept for a lost member of a dynamic group, which could have any number.
  void retire(Rank peer);
  /// This takes a while, so call it on a copy, outside the lock.
  void report(std::vector<OpenCall> open, Stats& stats) &&;

 private:
  struct Tally {
    void add(const ClosedCall& call);
    void merge(const Tally& other);
    CallStats summary() const;

    CallStats counts;
    Histogram latency;
  };
  struct FunctionTally {
    const FunctionInfo* function = nullptr;
    Tally tally;
  };

  Tally& tally_of(const FunctionInfo& function);
  Tally& tally_of(Rank peer);

  Side side_;
  const Membership* members_;
  std::unordered_map<uint64_t, FunctionTally> functions_;
  std::unordered_map<Rank, Tally> peers_;
};

/// The entry of a peer, which is added in its place if there is none.
PeerStats& entry_of(const WorkerInfo& peer, Stats& stats);

}  // namespace tensorcall::detail
