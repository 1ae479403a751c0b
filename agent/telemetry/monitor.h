#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include <tensorcall/agent/calls/call_counters.h>
#include <tensorcall/agent/runtime/trace_sink.h>
#include <tensorcall/agent/telemetry/status_protocol.h>
#include <tensorcall/transport/rendezvous/group_config.h>

namespace tensorcall::detail {

class StatusServer;
class Tracer;

struct MonitorConfig {
  /// No trace is recorded if this is empty.
  std::string trace_folder = {};
  bool serves_status = false;
  /// This is the same on all workers of a job, and on no others.
  std::string job = {};
  /// The log names the backend.
  Backend backend = Backend::Auto;
  /// Neither is there if the user brought a process group.
  std::optional<GroupConfig> group = {};
  Descriptor status_socket = {};
  /// See `ConnectedBackend`.
  Descriptor status_port_holder = {};
};

/// All that lets people see inside an agent: its lines in the log, its trace and its status.
///
/// The agent calls `start` and the three that stop, one at a time. Any thread may call the rest.
class Monitor {
 public:
  /// Shows work that is not a call in the stats and the trace, while this lives.
  class Span {
   public:
    /// `leader` is the worker that it is done for. `operation` must live for ever.
    Span(Monitor& monitor, const FunctionInfo& operation, Rank leader, uint64_t context);
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span();

   private:
    Monitor& monitor_;
    const uint64_t id_;
    std::list<OpenCall>::iterator entry_;
  };

  /// `stats` gives those of the whole agent.
  Monitor(const Membership& members, MonitorConfig config, std::function<Stats()> stats);
  ~Monitor();

  /// Returns null unless a trace is being recorded.
  TraceSink* tracer() const;
  void add_stats(Stats& stats) const;

  /// `store_reservation` is `AgentConfig::store_reservation`.
  void start(const Descriptor& store_reservation);
  void on_shutdown();
  /// Lets go of the group's meeting place. A stop that hangs can still be seen.
  void begin_stop();
  void end_stop();
  /// A process that exits without a stop calls this.
  void freeze();

 private:
  const Membership& members_;
  MonitorConfig config_;
  const std::function<Stats()> stats_;
  std::unique_ptr<Tracer> tracer_;
  std::atomic<WorkerPhase> phase_ = WorkerPhase::Serving;
  std::atomic<uint64_t> spans_ = 0;
  mutable std::mutex mutex_;  // Guards the next.
  std::list<OpenCall> open_spans_;
  std::unique_ptr<StatusServer> status_;
};

}  // namespace tensorcall::detail
