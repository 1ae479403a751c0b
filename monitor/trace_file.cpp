#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <optional>
#include <set>

#include <tensorcall/agent/telemetry/job_label.h>
#include <tensorcall/base/error.h>
#include <tensorcall/monitor/trace_file.h>
#include <tensorcall/wire/codecs.h>

namespace tensorcall::detail {
namespace {

// Times within these bounds can be added without overflow, and any others are damage.
constexpr int64_t kLatestTime = int64_t{1} << 62U;
constexpr int64_t kLongestTrace = int64_t{1} << 58U;
constexpr size_t kMostHeaderBytes = 4096;

struct TraceFile {
  std::filesystem::path path;
  TraceHeader header;
};

/// What follows the magic, up to that many bytes of the file.
Reader open_trace(const std::filesystem::path& path, size_t most_bytes) {
  // Only a regular file has a size, and opening any other could block.
  Bytes bytes(std::min<size_t>(std::filesystem::file_size(path), most_bytes), '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.read(bytes.data(), std::ssize(bytes))) {
    throw Error("it cannot be read");
  }
  if (!bytes.starts_with(kTraceMagic)) {
    throw Error("it is not a trace, or one of another version");
  }
  Reader in(Message{{}, std::move(bytes)});
  in.view(kTraceMagic.size());
  return in;
}

std::vector<TraceFile> list_traces(const std::string& folder, std::vector<std::string>& notes) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(folder, error);
  if (error) {
    throw UsageError("cannot read the folder " + folder + ": " + error.message());
  }
  std::vector<TraceFile> files;
  for (const auto& entry : entries) {
    try {
      if (entry.path().extension() == kTraceExtension) {
        auto header = open_trace(entry.path(), kMostHeaderBytes).read<TraceHeader>();
        if (std::min(header.steady_time, header.wall_time) < 0 ||
            std::max(header.steady_time, header.wall_time) > kLatestTime || header.id < 0 ||
            header.id >= kMaxRanks) {
          throw Error("it is damaged");
        }
        files.push_back({entry.path(), std::move(header)});
      }
    } catch (const std::exception& trouble) {
      notes.push_back("left out " + entry.path().filename().string() + ": " + trouble.what());
    }
  }
  std::ranges::sort(files, {}, [](const TraceFile& file) { return file.header.wall_time; });
  return files;
}

WorkerTrace read_trace(const TraceFile& file, std::vector<std::string>& notes) {
  Reader in = open_trace(file.path, SIZE_MAX);
  in.read<TraceHeader>();
  const TraceHeader& header = file.header;
  WorkerTrace trace{header};
  uint64_t dropped = 0;
  bool has_stopped = false;
  try {
    while (in.remaining() != 0) {
      auto event = in.read<TraceEvent>();
      if (event.time < header.steady_time || event.time - header.steady_time > kLongestTrace) {
        break;
      }
      event.time += header.wall_time - header.steady_time;
      dropped += event.kind == TraceKind::Gap ? event.amount : 0;
      has_stopped = has_stopped || event.kind == TraceKind::Stop;
      trace.events.push_back(std::move(event));
    }
  } catch (const ProtocolError&) {  // NOLINT(bugprone-empty-catch): so it has no stop.
  }
  if (!has_stopped) {
    notes.push_back("the trace of " + header.worker.name +
                    " breaks off: it was killed, or still runs");
  }
  if (dropped != 0) {
    notes.push_back(header.worker.name + " dropped " + std::to_string(dropped) +
                    " events, which it could not write fast enough");
  }
  return trace;
}

/// A dynamic group that meets at a file keeps its id from run to run. Those of the last run are
/// those who met its last member, or met one who did.
void keep_last_run(std::vector<WorkerTrace>& traces, std::vector<std::string>& notes) {
  std::set<std::pair<Rank, Rank>> meetings;
  for (const WorkerTrace& trace : traces) {
    for (const TraceEvent& event : trace.events) {
      if (event.kind == TraceKind::Join) {
        meetings.insert({{trace.header.id, event.peer}, {event.peer, trace.header.id}});
      }
    }
  }
  std::set<Rank> run{traces.back().header.id};
  for (size_t before = 0; std::exchange(before, run.size()) != run.size();) {
    for (const auto& [one, other] : meetings) {
      if (run.contains(one)) {
        run.insert(other);
      }
    }
  }
  const auto is_earlier = [&](const WorkerTrace& trace) { return !run.contains(trace.header.id); };
  if (const size_t count = std::erase_if(traces, is_earlier); count != 0) {
    notes.push_back("left out " + std::to_string(count) +
                    " of this group's traces, of earlier runs");
  }
}

}  // namespace

std::vector<WorkerTrace> read_traces(const std::string& folder, const std::string& job,
                                     std::vector<std::string>& notes) {
  const std::vector<TraceFile> files = list_traces(folder, notes);
  if (files.empty()) {
    throw UsageError("there is no trace in " + folder + (notes.empty() ? "" : "; " + join(notes)));
  }
  const std::string wanted = job.empty() ? job_label(files.back().header.job) : job;
  std::vector<WorkerTrace> traces;
  std::vector<std::string> others;
  std::set<Rank> ids;
  for (const TraceFile& file : files) {
    if (const std::string label = job_label(file.header.job); label != wanted) {
      if (std::ranges::find(others, label) == others.end()) {
        others.push_back(label);
      }
    } else if (ids.insert(file.header.id).second) {
      traces.push_back(read_trace(file, notes));
    } else {
      notes.push_back("left out " + file.path.filename().string() + ": it is a copy of another");
    }
  }
  if (traces.empty()) {
    throw UsageError("there is no trace of job " + job + " in " + folder + ", only of " +
                     join(others));
  }
  if (!others.empty()) {
    notes.push_back("left out the other jobs in the folder, oldest first: " + join(others));
  }
  if (traces.back().header.dynamic) {
    keep_last_run(traces, notes);
  }
  std::ranges::sort(traces, {}, [](const WorkerTrace& trace) { return trace.header.id; });
  return traces;
}

}  // namespace tensorcall::detail
