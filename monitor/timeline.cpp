#include <algorithm>
#include <map>
#include <queue>
#include <set>
#include <tuple>

#include <tensorcall/monitor/timeline.h>

namespace tensorcall::detail {
namespace {

/// What two workers saw an end of each.
struct Crossings {
  explicit Crossings(const std::vector<WorkerTrace>& traces) {
    for (const WorkerTrace& trace : traces) {
      for (const TraceEvent& event : trace.events) {
        if (event.kind == TraceKind::CallBegin) {
          arrows.try_emplace({trace.header.id, event.peer, event.id}, arrows.size() + 1);
        } else if (event.kind == TraceKind::TransferSent) {
          departures[{trace.header.id, event.peer, event.id, event.name}] = event.time;
        }
      }
    }
  }

  uint64_t arrow_of(Rank caller, Rank callee, uint64_t call) const {
    const auto found = arrows.find({caller, callee, call});
    return found == arrows.end() ? 0 : found->second;
  }

  std::map<std::tuple<Rank, Rank, uint64_t>, uint64_t> arrows;
  std::map<std::tuple<Rank, Rank, uint64_t, std::string_view>, int64_t> departures;
};

/// Pairs the events of one worker.
class Slicer {
 public:
  Slicer(Rank self, const Crossings& crossings) : self_(self), crossings_(crossings) {}

  void add(const TraceEvent& event) {
    last_time_ = std::max(last_time_, event.time);
    switch (event.kind) {
      case TraceKind::CallBegin:
        mark(Kind::Send, event).arrow = crossings_.arrow_of(self_, event.peer, event.id);
        open(Kind::Call, event).bytes_sent = event.amount;
        break;
      case TraceKind::CallEnd:
      case TraceKind::CallFailed:
        if (Slice* call = close(Kind::Call, event)) {
          call->bytes_received = event.amount;
          call->failed = event.kind == TraceKind::CallFailed;
        }
        break;
      case TraceKind::RequestBegin:
        begin_request(event);
        break;
      case TraceKind::RequestNamed:
        if (Slice* request = find(Kind::Request, event)) {
          request->name = event.name;
        }
        if (Slice* handler = find(Kind::Handler, event)) {
          handler->name = event.name;
        }
        break;
      case TraceKind::RequestEnd:
      case TraceKind::RequestFailed:
        if (Slice* request = close(Kind::Request, event)) {
          request->bytes_sent = event.amount;
          request->failed = event.kind == TraceKind::RequestFailed;
        }
        break;
      case TraceKind::HandlerBegin:
        begin_handler(event);
        break;
      case TraceKind::HandlerEnd:
        close(Kind::Handler, event);
        break;
      case TraceKind::TransferReceived:
        add_transfer(event);
        break;
      case TraceKind::SpanBegin:
        open(Kind::Backward, event).context = event.amount;
        break;
      case TraceKind::SpanEnd:
        close(Kind::Backward, event);
        break;
      case TraceKind::Join:
      case TraceKind::Loss:
        mark(Kind::Event, event);
        break;
      default:
        break;
    }
  }

  std::vector<Slice> finish() && {
    for (const auto& [key, index] : open_) {
      slices_[index].end = last_time_;
      slices_[index].unfinished = true;
    }
    std::ranges::stable_sort(slices_, {},
                             [](const Slice& slice) { return std::pair(slice.begin, -slice.end); });
    for (const Kind kind : {Kind::Call, Kind::Request, Kind::Transfer}) {
      spread_over_rows(kind);
    }
    return std::move(slices_);
  }

 private:
  using Kind = Slice::Kind;

  Slice& mark(Kind kind, const TraceEvent& event) {
    slices_.push_back({kind, event.name, event.peer, event.time, event.time, event.thread});
    return slices_.back();
  }

  Slice& open(Kind kind, const TraceEvent& event) {
    open_[{kind, event.peer, event.id}] = slices_.size();
    return mark(kind, event);
  }

  Slice* find(Kind kind, const TraceEvent& event) {
    const auto found = open_.find({kind, event.peer, event.id});
    return found == open_.end() ? nullptr : &slices_[found->second];
  }

  Slice* close(Kind kind, const TraceEvent& event) {
    Slice* slice = find(kind, event);
    if (slice != nullptr) {
      slice->end = std::max(slice->begin, event.time);
      open_.erase({kind, event.peer, event.id});
    }
    return slice;
  }

  // A call's arrow ends at its handler, or if it never gets one at its request.
  void begin_request(const TraceEvent& event) {
    Slice& request = open(Kind::Request, event);
    request.bytes_received = event.amount;
    request.arrow = crossings_.arrow_of(event.peer, self_, event.id);
  }

  void begin_handler(const TraceEvent& event) {
    Slice* request = find(Kind::Request, event);
    const uint64_t arrow = request == nullptr ? 0 : std::exchange(request->arrow, 0);
    open(Kind::Handler, event).arrow = arrow;
  }

  void add_transfer(const TraceEvent& event) {
    const auto sent = crossings_.departures.find({event.peer, self_, event.id, event.name});
    Slice& transfer = mark(Kind::Transfer, event);
    transfer.bytes_received = event.amount;
    if (sent != crossings_.departures.end()) {
      transfer.begin = std::min(sent->second, event.time);
    }
  }

  /// Each takes the first row that is free.
  void spread_over_rows(Kind kind) {
    using Occupant = std::pair<int64_t, uint32_t>;
    std::priority_queue<Occupant, std::vector<Occupant>, std::greater<>> taken;
    std::set<uint32_t> free;
    for (Slice& slice : slices_) {
      if (slice.kind != kind) {
        continue;
      }
      for (; !taken.empty() && taken.top().first < slice.begin; taken.pop()) {
        free.insert(taken.top().second);
      }
      slice.track =
          free.empty() ? static_cast<uint32_t>(taken.size()) : free.extract(free.begin()).value();
      taken.emplace(slice.end, slice.track);
    }
  }

  const Rank self_;
  const Crossings& crossings_;
  std::vector<Slice> slices_;
  std::map<std::tuple<Kind, Rank, uint64_t>, size_t> open_;
  int64_t last_time_ = 0;
};

}  // namespace

std::vector<std::vector<Slice>> make_timeline(const std::vector<WorkerTrace>& traces) {
  const Crossings crossings(traces);
  std::vector<std::vector<Slice>> timeline;
  for (const WorkerTrace& trace : traces) {
    Slicer slicer(trace.header.id, crossings);
    for (const TraceEvent& event : trace.events) {
      slicer.add(event);
    }
    timeline.push_back(std::move(slicer).finish());
  }
  return timeline;
}

}  // namespace tensorcall::detail
