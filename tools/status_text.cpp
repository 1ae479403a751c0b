#include "status_text.h"

#include <algorithm>
#include <initializer_list>
#include <iomanip>
#include <sstream>
#include <utility>
#include <vector>

#include <tensorcall/base/error.h>
#include <tensorcall/monitor/prometheus.h>

namespace tools {
namespace {

namespace rpc = tensorcall;
using std::to_string;
using Row = std::vector<std::string>;

/// With a blank line before it. Empty if it has only its headings.
std::string table(std::vector<Row> rows) {
  std::vector<size_t> widths(rows.front().size());
  for (Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = rpc::printable(row[i]);
      widths[i] = std::max(widths[i], row[i].size());
    }
  }
  std::string text = "\n";
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      text += row[i] + std::string(widths[i] + 2 - row[i].size(), ' ');
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return rows.size() > 1 ? text : "";
}

/// In the last of the units that leaves at least 1. Each comes with its size in the one before.
std::string scaled(double value, std::initializer_list<std::pair<double, const char*>> units) {
  const auto* unit = units.begin();
  while (unit + 1 != units.end() && value >= unit[1].first) {
    value /= (++unit)->first;
  }
  std::ostringstream text;
  text << std::fixed << std::setprecision(value < 100 && unit != units.begin() ? 1 : 0) << value
       << ' ' << unit->second;
  return text.str();
}

std::string time_text(std::chrono::duration<double, std::nano> time) {
  return scaled(time.count(),
                {{1, "ns"}, {1000, "us"}, {1000, "ms"}, {1000, "s"}, {60, "min"}, {60, "h"}});
}

std::string bytes_text(uint64_t bytes) {
  return scaled(static_cast<double>(bytes),
                {{1, "B"}, {1024, "KiB"}, {1024, "MiB"}, {1024, "GiB"}, {1024, "TiB"}});
}

std::string name_of(const rpc::WorkerStatus& worker) {
  return worker.worker.name.empty() ? "?" : worker.worker.name;
}

Row worker_row(const rpc::WorkerStatus& worker) {
  Row row{worker.worker.rank < 0 ? "?" : to_string(worker.worker.rank), name_of(worker),
          to_string(worker.state) + (worker.in_shutdown ? " in shutdown()" : ""), worker.host,
          worker.process == 0 ? "" : to_string(worker.process)};
  if (const auto& stats = worker.stats) {
    uint64_t handling = 0;
    uint64_t queued = 0;
    for (const rpc::PeerStats& peer : stats->peers) {
      handling += peer.handled.in_flight;
      queued += peer.handled.queued;
    }
    row.insert(row.end(),
               {to_string(stats->pending_calls), to_string(queued), to_string(handling - queued),
                to_string(stats->busy_threads) + "/" + to_string(stats->num_worker_threads),
                to_string(stats->owned_rrefs), to_string(stats->held_rrefs),
                to_string(stats->autograd_contexts), to_string(stats->open_streams)});
  }
  return row;
}

Row call_row(const std::string& worker, const rpc::CallInFlight& call) {
  const bool is_sent = call.state == rpc::CallState::Sent;
  const bool is_queued = call.state == rpc::CallState::Queued;
  return {worker, time_text(call.age),
          is_sent     ? "sent"
          : is_queued ? "queued"
                      : "running",
          (is_sent ? "to " : "from ") + call.peer, call.function};
}

Row queue_row(const std::string& worker, const rpc::QueueStats& queue) {
  return {
      worker, queue.name,
      to_string(queue.size) + "/" + to_string(queue.capacity) + (queue.closed ? ", closed" : ""),
      to_string(queue.waiting_pushes), to_string(queue.waiting_pops)};
}

Row figure_headings(Row start) {
  start.insert(start.end(), {"SIDE", "CALLS", "ERRORS", "SENT", "RECEIVED", "P50", "P90", "P99",
                             "MAX", "MEAN QUEUED"});
  return start;
}

/// For a function or a peer, a row for each side on which a call has ended.
template <class Figures>
void add_figures(std::vector<Row>& rows, const Row& start, const Figures& figures) {
  for (const rpc::CallStats* calls : {&figures.made, &figures.handled}) {
    if (calls->calls != 0) {
      const bool made = calls == &figures.made;
      Row& row = rows.emplace_back(start);
      row.insert(row.end(),
                 {made ? "made" : "handled", to_string(calls->calls), to_string(calls->errors),
                  bytes_text(calls->bytes_sent), bytes_text(calls->bytes_received),
                  time_text(calls->latency.p50), time_text(calls->latency.p90),
                  time_text(calls->latency.p99), time_text(calls->latency.max),
                  made ? "" : time_text(calls->time_queued / static_cast<double>(calls->calls))});
    }
  }
}

std::string channels_text(const rpc::Path& path) {
  std::string text;
  for (const rpc::TensorChannel channel : path.channels) {
    text += (text.empty() ? "" : ",") + to_string(channel);
  }
  return text.empty() ? "none" : text;
}

bool is_in_trouble(const rpc::WorkerStatus& worker) {
  return worker.stats ? !worker.note.empty() : worker.state != rpc::WorkerState::Left;
}

std::string as_prometheus(const std::vector<rpc::JobStatus>& jobs) {
  if (jobs.size() > 1) {
    throw rpc::UsageError("several jobs run here: choose one by its address or with --pid");
  }
  std::vector<rpc::Stats> all;
  for (const rpc::WorkerStatus& worker : jobs.front().workers) {
    if (worker.stats) {
      all.push_back(*worker.stats);
    }
  }
  return rpc::to_prometheus(all);
}

}  // namespace

std::string describe(const rpc::JobStatus& job, bool with_details) {
  std::vector<Row> workers{{"RANK", "WORKER", "STATE", "HOST", "PID", "SENT", "QUEUED", "RUNNING",
                            "THREADS", "OWNED", "HELD", "CONTEXTS", "STREAMS"}};
  std::vector<Row> queues{{"WORKER", "QUEUE", "ITEMS", "PUSHING", "POPPING"}};
  std::vector<Row> names{{"WORKER", "PUBLISHES"}};
  std::vector<Row> notes{{"WORKER", "NOTE"}};
  std::vector<Row> calls{{"WORKER", "IN FLIGHT", "STATE", "PEER", "FUNCTION"}};
  std::vector<Row> functions{figure_headings({"WORKER", "FUNCTION"})};
  std::vector<Row> peers{figure_headings({"WORKER", "PEER", "LINK", "CHANNELS"})};
  for (const rpc::WorkerStatus& worker : job.workers) {
    const std::string name = name_of(worker);
    workers.push_back(worker_row(worker));
    if (!worker.note.empty()) {
      notes.push_back({name, worker.note});
    }
    if (!worker.stats) {
      continue;
    }
    for (const rpc::QueueStats& queue : worker.stats->queues) {
      queues.push_back(queue_row(name, queue));
    }
    for (const std::string& published : worker.stats->names) {
      names.push_back({name, published});
    }
    for (const rpc::CallInFlight& call : worker.stats->oldest_calls) {
      calls.push_back(call_row(name, call));
    }
    for (const rpc::FunctionStats& function : worker.stats->functions) {
      add_figures(functions, {name, function.name}, function);
    }
    for (const rpc::PeerStats& peer : worker.stats->peers) {
      add_figures(peers,
                  {name, peer.worker.name, to_string(peer.path.link), channels_text(peer.path)},
                  peer);
    }
  }
  const std::string title = "Job " + job.id +
                            (job.init_method.empty() ? "" : " at " + job.init_method) +
                            (job.dynamic ? ", a dynamic group" : "");
  return rpc::printable(title) + "\n" + table(workers) + table(notes) + table(queues) +
         table(names) + table(calls) + (with_details ? table(functions) + table(peers) : "");
}

Report report(const std::vector<rpc::JobStatus>& jobs, bool with_details, bool prometheus) {
  if (jobs.empty()) {
    throw rpc::UsageError("you run no job on this host; for one elsewhere, give its address");
  }
  Report result{prometheus ? as_prometheus(jobs) : ""};
  for (const rpc::JobStatus& job : jobs) {
    if (!prometheus) {
      result.text += (&job == jobs.data() ? "" : "\n") + describe(job, with_details);
    }
    result.shows_trouble |= std::ranges::any_of(job.workers, is_in_trouble);
  }
  return result;
}

}  // namespace tools
