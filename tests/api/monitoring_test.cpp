#include <set>
#include <sstream>

#include "api/user.h"

namespace user {
namespace {

constexpr rpc::Function<"later", void()> later;

TEST_CASE("API: counters", "[api]") {
  const Solo solo;
  const auto kept = rpc::make_rref(1);
  const rpc::Stats stats = solo.agent.stats();
  REQUIRE((stats.worker.name == "solo" && stats.owned_rrefs == 1 && stats.held_rrefs == 1));
  REQUIRE(stats.pending_calls + stats.autograd_contexts + stats.queued_tasks == 0);
  REQUIRE(stats.busy_threads <= stats.live_threads);
  REQUIRE(stats.num_worker_threads == 16);
  const rpc::Traffic sent = stats.traffic;
  REQUIRE(sent.link_messages + sent.ring_messages + sent.direct_bytes + sent.pipe_messages +
              sent.pipe_bytes + sent.process_group_messages + sent.device_bytes +
              sent.staged_bytes + sent.link_bytes ==
          0);
}

TEST_CASE("API: calls by function and by peer", "[api]") {
  const rpc::Promise<void> release;
  const Solo solo(rpc::Registry().add<later>([&] { return release.get_future(); }));
  const rpc::Future<void> call = rpc::rpc_async<later>(0);
  const std::vector<rpc::CallInFlight> calls = solo.agent.stats().oldest_calls;
  release.set_value();
  call.get();
  REQUIRE(calls.size() == 2);
  std::set<rpc::CallState> states;
  for (const rpc::CallInFlight& one : calls) {
    REQUIRE((one.function == "later" && one.peer == "solo" && one.age >= 0s));
    states.insert(one.state);
  }
  REQUIRE(states.contains(rpc::CallState::Sent));
  REQUIRE(states.contains(rpc::CallState::Queued) != states.contains(rpc::CallState::Running));

  const rpc::Stats stats = solo.agent.stats();
  const rpc::FunctionStats& function = stats.functions.at(0);
  const rpc::PeerStats& peer = stats.peers.at(0);
  REQUIRE((function.name == "later" && peer.worker.name == "solo"));
  REQUIRE(function.handled.queued + peer.handled.queued == 0);
  for (const rpc::CallStats& made : {function.made, peer.made}) {
    REQUIRE((made.calls == 1 && made.errors + made.in_flight == 0 && made.time_queued == 0s));
    REQUIRE(made.bytes_sent > made.bytes_received);
    const rpc::Latency& time = made.latency;
    REQUIRE((time.p50 == time.p90 && time.p90 == time.p99 && time.max == time.total));
  }
  const rpc::Path& path = peer.path;
  REQUIRE((path.link == rpc::LinkKind::Local && path.channels.empty()));
}

TEST_CASE("API: the names of links and channels", "[api]") {
  REQUIRE(rpc::to_string(rpc::LinkKind::None) == "none");
  REQUIRE(rpc::to_string(rpc::LinkKind::Local) == "local");
  REQUIRE(rpc::to_string(rpc::LinkKind::Ring) == "ring");
  REQUIRE(rpc::to_string(rpc::LinkKind::Socket) == "socket");
  REQUIRE(rpc::to_string(rpc::LinkKind::ProcessGroup) == "process_group");
  REQUIRE(rpc::to_string(rpc::TensorChannel::Basic) == "basic");
  REQUIRE(rpc::to_string(rpc::TensorChannel::Cma) == "cma");
  REQUIRE(rpc::to_string(rpc::TensorChannel::DirectRead) == "direct_read");
  REQUIRE(rpc::to_string(rpc::TensorChannel::ProcessGroup) == "process_group");
  REQUIRE(rpc::to_string(rpc::TensorChannel::CudaXth) == "cuda_xth");
  REQUIRE(rpc::to_string(rpc::TensorChannel::CudaIpc) == "cuda_ipc");
  REQUIRE(rpc::to_string(rpc::TensorChannel::CudaGdr) == "cuda_gdr");
  REQUIRE(rpc::to_string(rpc::TensorChannel::CudaBasic) == "cuda_basic");
  REQUIRE(rpc::to_string(rpc::TensorChannel::PinnedHost) == "pinned_host");
}

TEST_CASE("API: the log and the trace", "[api]") {
  const Folder folder;
  rpc::Options options = folder.options();
  REQUIRE((!options.log_level && !options.trace && !options.status));
  options.log_level = rpc::LogLevel::Info;
  options.trace = (folder.path / "trace").string();
  options.status = false;

  std::vector<rpc::LogRecord> records;
  rpc::set_log_level(rpc::LogLevel::Off);
  rpc::set_log_sink([&](const rpc::LogRecord& record) { records.push_back(record); });
  rpc::init_rpc("solo", {}, options).shutdown();
  rpc::set_log_sink(rpc::LogSink());
  rpc::set_log_level(rpc::LogLevel::Warning);

  const rpc::LogRecord& first = records.at(0);
  REQUIRE((first.level > rpc::LogLevel::Debug && first.worker == "solo" && !first.text.empty()));
  REQUIRE(rpc::printable("a\n") == "a\\x0a");

  std::ostringstream timeline;
  const rpc::TraceSummary summary = rpc::merge_traces(folder.path / "trace", timeline);
  REQUIRE((summary.workers == 1 && summary.notes.empty()));
  REQUIRE(timeline.str().find("solo") != std::string::npos);
  REQUIRE(rpc::merge_traces(folder.path / "trace", timeline, summary.job).slices == summary.slices);
}

TEST_CASE("API: a job's status", "[api]") {
  const Solo solo;
  rpc::StatusOptions options;
  REQUIRE((options.init_method.empty() && !options.process && !options.token));
  REQUIRE(options.timeout == 2s);
  options = {.init_method = "", .process = ::getpid(), .token = "", .timeout = 1min};
  const rpc::JobStatus job = rpc::query_status(options).at(0);
  REQUIRE((!job.id.empty() && job.init_method.starts_with("file://") && !job.dynamic));
  const rpc::WorkerStatus& status = job.workers.at(0);
  REQUIRE((status.worker.name == "solo" && !status.host.empty() && status.process == ::getpid()));
  REQUIRE((status.state == rpc::WorkerState::Alive && !status.in_shutdown && status.note.empty()));

  const rpc::Stats stats = status.stats.value_or(rpc::Stats());
  REQUIRE(rpc::to_prometheus(stats).find("tensorcall_pending_calls{worker=\"solo\"} 0") !=
          std::string::npos);
  REQUIRE(rpc::to_prometheus(std::vector{stats}) == rpc::to_prometheus(stats));

  REQUIRE(rpc::to_string(rpc::WorkerState::Stopping) == "stopping");
  REQUIRE(rpc::to_string(rpc::WorkerState::Silent) == "silent");
  REQUIRE(rpc::to_string(rpc::WorkerState::Lost) == "lost");
  REQUIRE(rpc::to_string(rpc::WorkerState::Left) == "left");
  REQUIRE(rpc::to_string(rpc::WorkerState::Unknown) == "unknown");
}

}  // namespace
}  // namespace user
