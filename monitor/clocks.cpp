#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <tuple>

#include <tensorcall/monitor/clocks.h>

namespace tensorcall::detail {
namespace {

/// A clock is known by the index of the first trace that uses it.
using ClockId = size_t;
/// By the sender's and the receiver's clock, the least time that a message seems to have taken.
using Delays = std::map<std::pair<ClockId, ClockId>, int64_t>;

void shift_trace(WorkerTrace& trace, int64_t by) {
  trace.header.wall_time += by;
  for (TraceEvent& event : trace.events) {
    event.time += by;
  }
}

/// Gives each trace's clock. The wall clock may have been set between two workers' starts.
std::vector<ClockId> unite_shared_clocks(std::vector<WorkerTrace>& traces) {
  std::map<std::string, ClockId> known;
  std::vector<ClockId> clocks;
  const auto offset = [](const WorkerTrace& trace) {
    return trace.header.wall_time - trace.header.steady_time;
  };
  for (WorkerTrace& trace : traces) {
    clocks.push_back(known.try_emplace(trace.header.clock, clocks.size()).first->second);
    shift_trace(trace, offset(traces[clocks.back()]) - offset(trace));
  }
  return clocks;
}

Delays least_delays(const std::vector<WorkerTrace>& traces, const std::vector<ClockId>& clocks) {
  // Sender, receiver, whether it is a reply, and the call's id.
  using Key = std::tuple<Rank, Rank, bool, uint64_t>;
  std::map<Key, std::pair<ClockId, int64_t>> departures;
  for (size_t i = 0; i < traces.size(); ++i) {
    for (const TraceEvent& event : traces[i].events) {
      if (event.kind == TraceKind::CallBegin || event.kind == TraceKind::ReplySent) {
        departures[{traces[i].header.id, event.peer, event.kind == TraceKind::ReplySent,
                    event.id}] = {clocks[i], event.time};
      }
    }
  }
  Delays delays;
  for (size_t i = 0; i < traces.size(); ++i) {
    for (const TraceEvent& event : traces[i].events) {
      if (event.kind != TraceKind::RequestBegin && event.kind != TraceKind::CallEnd) {
        continue;
      }
      const auto sent = departures.find(
          {event.peer, traces[i].header.id, event.kind == TraceKind::CallEnd, event.id});
      if (sent != departures.end() && sent->second.first != clocks[i]) {
        const int64_t delay = event.time - sent->second.second;
        int64_t& least = delays.try_emplace({sent->second.first, clocks[i]}, delay).first->second;
        least = std::min(least, delay);
      }
    }
  }
  return delays;
}

/// What to add to `other`, given what is added to `settled`. Nothing if they never spoke.
std::optional<int64_t> shift_against(const Delays& delays, ClockId settled, int64_t shift,
                                     ClockId other) {
  const auto out = delays.find({settled, other});
  const auto back = delays.find({other, settled});
  if (out == delays.end() && back == delays.end()) {
    return std::nullopt;
  }
  const int64_t least = out == delays.end() ? INT64_MIN : shift - out->second;
  const int64_t most = back == delays.end() ? INT64_MAX : shift + back->second;
  if (least <= 0 && most >= 0) {
    return 0;
  }
  return out == delays.end() ? most : back == delays.end() ? least : least + (most - least) / 2;
}

std::map<ClockId, int64_t> choose_shifts(const std::vector<ClockId>& clocks, const Delays& delays) {
  std::map<ClockId, int64_t> shifts;
  for (const ClockId root : clocks) {
    std::deque<ClockId> reached;
    if (shifts.try_emplace(root, 0).second) {
      reached.push_back(root);
    }
    for (; !reached.empty(); reached.pop_front()) {
      for (const ClockId other : clocks) {
        const auto shift = shift_against(delays, reached.front(), shifts[reached.front()], other);
        if (shift && shifts.try_emplace(other, *shift).second) {
          reached.push_back(other);
        }
      }
    }
  }
  // Each was set against one other, which may not suit a third. Where drift leaves no way to suit
  // all, this would not end by itself.
  for (size_t round = 0; round < shifts.size(); ++round) {
    auto relaxed = shifts;
    for (const auto& [way, delay] : delays) {
      relaxed[way.second] = std::max(relaxed[way.second], relaxed[way.first] - delay);
    }
    if (std::exchange(shifts, relaxed) == relaxed) {
      break;
    }
  }
  return shifts;
}

}  // namespace

void align_clocks(std::vector<WorkerTrace>& traces, std::vector<std::string>& notes) {
  const std::vector<ClockId> clocks = unite_shared_clocks(traces);
  if (std::ranges::max(clocks) != 0) {
    const auto shifts = choose_shifts(clocks, least_delays(traces, clocks));
    for (size_t i = 0; i < traces.size(); ++i) {
      const int64_t shift = shifts.at(clocks[i]);
      shift_trace(traces[i], shift);
      if (shift != 0 && clocks[i] == i) {
        notes.push_back("moved the clock of " + traces[i].header.worker.name + "'s host by " +
                        to_text(std::chrono::round<Duration>(std::chrono::nanoseconds(shift))));
      }
    }
  }
  const auto start_of = [](const WorkerTrace& trace) { return trace.header.wall_time; };
  const int64_t origin = start_of(*std::ranges::min_element(traces, {}, start_of));
  for (WorkerTrace& trace : traces) {
    shift_trace(trace, -origin);
  }
}

}  // namespace tensorcall::detail
