#include <algorithm>
#include <map>

#include <tensorcall/agent/calls/call_counters.h>

namespace tensorcall::detail {
namespace {

// Stands for all that have gone from a dynamic group.
constexpr Rank kGone = -1;

FunctionStats& entry_of_function(const std::string& name, Stats& stats) {
  const auto place = std::ranges::lower_bound(stats.functions, name, {}, &FunctionStats::name);
  return place != stats.functions.end() && place->name == name
             ? *place
             : *stats.functions.insert(place, {name});
}

}  // namespace

const FunctionInfo& unknown_function() {
  static const auto& info = *new FunctionInfo("(unknown)");
  return info;
}

PeerStats& entry_of(const WorkerInfo& peer, Stats& stats) {
  const auto place = std::ranges::partition_point(stats.peers, [&](const PeerStats& entry) {
    return std::tie(entry.worker.rank, entry.worker.name) < std::tie(peer.rank, peer.name);
  });
  return place != stats.peers.end() && place->worker == peer ? *place
                                                             : *stats.peers.insert(place, {peer});
}

void add_oldest_calls(std::vector<OpenCall> calls, const Membership& members, Stats& stats) {
  constexpr size_t kMostInOneState = 16;
  const auto now = Clock::now();
  for (const CallState state : {CallState::Sent, CallState::Queued, CallState::Running}) {
    const auto end = std::ranges::partition(calls, [&](const OpenCall& call) {
                       return call.state == state;
                     }).begin();
    const auto last = calls.begin() + std::min<ptrdiff_t>(end - calls.begin(), kMostInOneState);
    std::ranges::partial_sort(calls.begin(), last, end, {}, &OpenCall::since);
    for (auto call = calls.begin(); call != last; ++call) {
      stats.oldest_calls.push_back({call->function->name, members.name(call->peer), state,
                                    std::chrono::ceil<Duration>(now - call->since)});
    }
  }
  std::ranges::stable_sort(stats.oldest_calls, std::greater(), &CallInFlight::age);
  std::map<CallState, size_t> seen;
  std::vector<CallInFlight> kept;
  for (CallInFlight& call : stats.oldest_calls) {
    if (++seen[call.state] <= kMostInOneState) {
      kept.push_back(std::move(call));
    }
  }
  stats.oldest_calls = std::move(kept);
}

void CallCounters::Tally::add(const ClosedCall& call) {
  ++counts.calls;
  counts.errors += call.succeeded ? 0 : 1;
  counts.bytes_sent += call.bytes_sent;
  counts.bytes_received += call.bytes_received;
  counts.time_queued += call.time_queued;
  latency.add(call.latency);
}

void CallCounters::Tally::merge(const Tally& other) {
  counts.calls += other.counts.calls;
  counts.errors += other.counts.errors;
  counts.bytes_sent += other.counts.bytes_sent;
  counts.bytes_received += other.counts.bytes_received;
  counts.in_flight += other.counts.in_flight;
  counts.queued += other.counts.queued;
  counts.time_queued += other.counts.time_queued;
  latency.merge(other.latency);
}

CallStats CallCounters::Tally::summary() const {
  CallStats stats = counts;
  stats.latency = latency.summary();
  return stats;
}

CallCounters::Tally& CallCounters::tally_of(const FunctionInfo& function) {
  FunctionTally& entry = functions_[function.id];
  entry.function = &function;
  return entry.tally;
}

CallCounters::Tally& CallCounters::tally_of(Rank peer) {
  return peers_[members_->dynamic() && members_->is_lost(peer) ? kGone : peer];
}

void CallCounters::count(const ClosedCall& call) {
  tally_of(*call.function).add(call);
  tally_of(call.peer).add(call);
}

void CallCounters::retire(Rank peer) {
  if (const auto found = peers_.find(peer); found != peers_.end() && members_->dynamic()) {
    const auto node = peers_.extract(found);
    peers_[kGone].merge(node.mapped());
  }
}

void CallCounters::report(std::vector<OpenCall> open, Stats& stats) && {
  for (const OpenCall& call : open) {
    for (Tally* tally : {&tally_of(*call.function), &tally_of(call.peer)}) {
      ++tally->counts.in_flight;
      tally->counts.queued += call.state == CallState::Queued ? 1 : 0;
    }
  }
  for (const auto& [id, entry] : functions_) {
    FunctionStats& function = entry_of_function(entry.function->name, stats);
    (side_ == Side::Made ? function.made : function.handled) = entry.tally.summary();
  }
  // One that is leaving can have the name and rank of its successor.
  std::map<WorkerInfo, Tally> by_worker;
  for (const auto& [rank, tally] : peers_) {
    const bool is_gone = rank == kGone || (members_->dynamic() && members_->is_lost(rank));
    by_worker[is_gone ? WorkerInfo{"(gone)", kGone} : members_->info(rank)].merge(tally);
  }
  for (const auto& [worker, tally] : by_worker) {
    PeerStats& peer = entry_of(worker, stats);
    (side_ == Side::Made ? peer.made : peer.handled) = tally.summary();
  }
  add_oldest_calls(std::move(open), *members_, stats);
}

}  // namespace tensorcall::detail
