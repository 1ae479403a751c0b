#include <tensorcall/agent/telemetry/monitor.h>
#include <tensorcall/agent/telemetry/status_server.h>
#include <tensorcall/agent/telemetry/tracer.h>
#include <tensorcall/base/log.h>

namespace tensorcall::detail {

Monitor::Span::Span(Monitor& monitor, const FunctionInfo& operation, Rank leader, uint64_t context)
    : monitor_(monitor), id_(++monitor.spans_) {
  const auto now = Clock::now();
  if (TraceSink* tracer = monitor.tracer()) {
    tracer->record(TraceKind::SpanBegin, now, leader, id_, context, operation.name);
  }
  const std::scoped_lock lock(monitor.mutex_);
  entry_ = monitor.open_spans_.insert(monitor.open_spans_.end(),
                                      {&operation, leader, CallState::Running, now});
}

Monitor::Span::~Span() {
  if (TraceSink* tracer = monitor_.tracer()) {
    tracer->record(TraceKind::SpanEnd, Clock::now(), entry_->peer, id_, 0, {});
  }
  const std::scoped_lock lock(monitor_.mutex_);
  monitor_.open_spans_.erase(entry_);
}

Monitor::Monitor(const Membership& members, MonitorConfig config, std::function<Stats()> stats)
    : members_(members),
      config_(std::move(config)),
      stats_(std::move(stats)),
      tracer_(config_.trace_folder.empty()
                  ? nullptr
                  : std::make_unique<Tracer>(config_.trace_folder, config_.job, members)) {}

Monitor::~Monitor() {
  if (tracer_ && !tracer_->close()) {
    std::ignore = tracer_.release();
  }
}

TraceSink* Monitor::tracer() const {
  return tracer_.get();
}

void Monitor::add_stats(Stats& stats) const {
  stats.worker = members_.self();
  std::unique_lock lock(mutex_);
  std::vector<OpenCall> spans(open_spans_.begin(), open_spans_.end());
  lock.unlock();
  add_oldest_calls(std::move(spans), members_, stats);
}

void Monitor::start(const Descriptor& store_reservation) {
  const std::string& name = members_.self().name;
  log_info(
      name,
      "started as rank " + std::to_string(members_.self().rank) + " of " +
          (members_.dynamic() ? "a dynamic group" : std::to_string(members_.visible().size())) +
          (config_.group ? " at " + config_.group->store.to_string() : "") + ", on the " +
          name_of(config_.backend) + " backend, in process " + std::to_string(process_id()));
  Descriptor socket = std::move(config_.status_socket);
  try {
    if (config_.serves_status) {
      status_ =
          std::make_unique<StatusServer>(members_, config_.job, config_.group, std::move(socket),
                                         store_reservation, [this](StatusReport& report) {
                                           report.phase = phase_;
                                           report.stats = stats_();
                                         });
    }
  } catch (const std::exception& error) {
    log_warning(name, std::string("tensorcall-status will not see this worker: ") + error.what());
  }
}

void Monitor::on_shutdown() {
  WorkerPhase serving = WorkerPhase::Serving;
  if (phase_.compare_exchange_strong(serving, WorkerPhase::AwaitingOthers)) {
    log_info(members_.self().name, "is ready to stop, and serves until the group is too");
  }
}

void Monitor::begin_stop() {
  phase_ = WorkerPhase::Stopping;
  if (status_) {
    status_->leave_meeting_place();
  }
}

void Monitor::end_stop() {
  log_info(members_.self().name, "has stopped");
  config_.status_socket = Descriptor();  // It is still here if the start failed.
  freeze();
  config_.status_port_holder = Descriptor();
}

void Monitor::freeze() {
  status_.reset();
  if (tracer_) {
    tracer_->close();
  }
  flush_log();
}

}  // namespace tensorcall::detail
