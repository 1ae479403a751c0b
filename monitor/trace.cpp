#include <array>
#include <map>
#include <ostream>

#include <tensorcall/agent/telemetry/job_label.h>
#include <tensorcall/base/error.h>
#include <tensorcall/monitor/clocks.h>
#include <tensorcall/monitor/quoting.h>
#include <tensorcall/monitor/timeline.h>
#include <tensorcall/monitor/trace.h>

namespace tensorcall {
namespace detail {
namespace {

// By Slice::Kind.
constexpr std::array kCategories{"call",    "request",  "transfer", "send",
                                 "handler", "backward", "event"};
constexpr std::array kRowNames{"calls made", "calls handled", "transfers in"};

std::string in_microseconds(int64_t nanoseconds) {
  return std::to_string(nanoseconds / 1000) + "." +
         std::to_string(1000 + nanoseconds % 1000).substr(1);
}

/// Writes the JSON trace event format, one event on each line. A worker is a process in it.
class EventWriter {
 public:
  EventWriter(std::ostream& out, const std::vector<WorkerTrace>& traces) : out_(out) {
    for (const WorkerTrace& trace : traces) {
      names_[trace.header.id] = trace.header.worker.name;
    }
    out_ << R"({"displayTimeUnit":"ns","traceEvents":[)";
  }

  void write_worker(const TraceHeader& header, const std::vector<Slice>& slices) {
    process_ = std::to_string(header.id + 1);
    write_name("process_name", 0, header.worker.name);
    // Threads come first. Viewers take a thread's number to be unique among all processes.
    std::map<std::pair<int, uint32_t>, uint64_t> tracks;
    for (const Slice& slice : slices) {
      tracks[track_of(slice)] = 0;
    }
    for (auto& [track, number] : tracks) {
      number = ++last_track_;
      write_name("thread_name", number, track.first < 0 ? "thread" : kRowNames.at(track.first));
    }
    for (const Slice& slice : slices) {
      write_slice(slice, tracks[track_of(slice)]);
    }
  }

  void finish() { out_ << "\n]}\n"; }

 private:
  static std::pair<int, uint32_t> track_of(const Slice& slice) {
    return {slice.is_on_thread() ? -1 : static_cast<int>(slice.kind), slice.track};
  }

  void write_name(const std::string& what, uint64_t track, const std::string& name) {
    write('M', what, track, R"("args":{"name":)" + quote(name) + "}");
  }

  void write_slice(const Slice& slice, uint64_t track) {
    const bool is_send = slice.kind == Slice::Kind::Send;
    std::string fields = R"("cat":)" + quote(kCategories.at(static_cast<size_t>(slice.kind))) +
                         R"(,"ts":)" + in_microseconds(slice.begin) + R"(,"dur":)" +
                         in_microseconds(slice.end - slice.begin);
    if (slice.arrow != 0) {
      fields += R"(,"bind_id":)" + std::to_string(slice.arrow) +
                (is_send ? R"(,"flow_out":true)" : R"(,"flow_in":true)");
    }
    write('X', slice.name, track, fields + R"(,"args":{)" + arguments_of(slice) + "}");
  }

  std::string arguments_of(const Slice& slice) const {
    const auto peer = names_.find(slice.peer);
    std::string arguments =
        R"("peer":)" +
        quote(peer == names_.end() ? "member " + std::to_string(slice.peer) : peer->second);
    if (slice.bytes_sent) {
      arguments += R"(,"bytes_sent":)" + std::to_string(*slice.bytes_sent);
    }
    if (slice.bytes_received) {
      arguments += R"(,"bytes_received":)" + std::to_string(*slice.bytes_received);
    }
    if (slice.context) {  // As text, since a reader may keep only 53 bits of a number.
      arguments += R"(,"context":)" + quote(std::to_string(*slice.context));
    }
    return arguments + (slice.failed ? R"(,"failed":true)" : "") +
           (slice.unfinished ? R"(,"unfinished":true)" : "");
  }

  void write(char phase, const std::string& name, uint64_t track, const std::string& fields) {
    out_ << std::exchange(separator_, ",\n") << R"({"ph":")" << phase << R"(","name":)"
         << quote(name) << R"(,"pid":)" << process_ << R"(,"tid":)" << std::to_string(track) << ','
         << fields << '}';
  }

  std::ostream& out_;
  std::map<Rank, std::string> names_;
  std::string process_;
  // Above every process's number, or that thread would pass for a process's main one.
  uint64_t last_track_ = uint64_t{2} * kMaxRanks;
  const char* separator_ = "\n";
};

}  // namespace
}  // namespace detail

TraceSummary merge_traces(const std::filesystem::path& folder, std::ostream& timeline,
                          const std::string& job) {
  std::vector<std::string> notes;
  auto traces = detail::read_traces(folder.string(), job, notes);
  detail::align_clocks(traces, notes);
  const auto slices = detail::make_timeline(traces);

  TraceSummary summary{detail::job_label(traces.front().header.job), traces.size()};
  detail::EventWriter writer(timeline, traces);
  for (size_t i = 0; i < traces.size(); ++i) {
    writer.write_worker(traces[i].header, slices[i]);
    summary.slices += slices[i].size();
  }
  writer.finish();
  for (const std::string& note : notes) {
    summary.notes.push_back(printable(note));
  }
  return summary;
}

}  // namespace tensorcall
