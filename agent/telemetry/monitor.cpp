#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/telemetry/monitor.h>
#include <tensorcall/agent/telemetry/status_server.h>
#include <tensorcall/agent/telemetry/tracer.h>
#include <tensorcall/base/log.h>

namespace tensorcall::detail {

Monitor::Span::Span(Monitor& monitor, const FunctionInfo& operation, Rank leader, uint64_t context)
    : monitor_(monitor), id_(++monitor.spans_) {
  const auto now = Clock::now();
  if (Tracer* tracer = monitor.tracer()) {
    tracer->record(TraceKind::SpanBegin, now, leader, id_, context, operation.name);
  }
  const std::scoped_lock lock(monitor.mutex_);
  entry_ = monitor.open_spans_.insert(monitor.open_spans_.end(),
                                      {&operation, leader, CallState::Running, now});
}

Monitor::Span::~Span() {
  if (Tracer* tracer = monitor_.tracer()) {
    tracer->record(TraceKind::SpanEnd, Clock::now(), entry_->peer, id_);
  }
  const std::scoped_lock lock(monitor_.mutex_);
  monitor_.open_spans_.erase(entry_);
}

Monitor::Monitor(AgentCore& agent, MonitorConfig config)
    : agent_(agent),
      config_(std::move(config)),
      tracer_(config_.trace_folder.empty()
                  ? nullptr
                  : std::make_unique<Tracer>(config_.trace_folder, config_.job, agent.members())) {}

Monitor::~Monitor() {
  if (tracer_ && !tracer_->close()) {
    std::ignore = tracer_.release();
  }
}

void Monitor::add_stats(Stats& stats) const {
  const Membership& members = agent_.members();
  stats.worker = members.self();
  for (const Rank peer : members.visible()) {
    Path& path = entry_of(members.info(peer), stats).path;
    if (peer == agent_.rank()) {
      path.link = LinkKind::Local;
    } else if (!members.is_lost(peer) && !agent_.stopped()) {
      path = agent_.transport().path_to(peer);
      if (agent_.staging().has_staged_for(peer)) {
        path.channels.push_back(TensorChannel::PinnedHost);
      }
    }
  }
  std::unique_lock lock(mutex_);
  std::vector<OpenCall> spans(open_spans_.begin(), open_spans_.end());
  lock.unlock();
  add_oldest_calls(std::move(spans), members, stats);
}

void Monitor::start(const Descriptor& store_reservation) {
  const Membership& members = agent_.members();
  const std::string& name = members.self().name;
  log_info(name,
           "started as rank " + std::to_string(members.self().rank) + " of " +
               (members.dynamic() ? "a dynamic group" : std::to_string(members.visible().size())) +
               (config_.group ? " at " + config_.group->store.to_string() : "") + ", on the " +
               name_of(config_.backend) + " backend, in process " + std::to_string(process_id()));
  Descriptor socket = std::move(config_.status_socket);
  try {
    if (config_.serves_status) {
      status_ =
          std::make_unique<StatusServer>(agent_, config_, std::move(socket), store_reservation);
    }
  } catch (const std::exception& error) {
    log_warning(name, std::string("tensorcall-status will not see this worker: ") + error.what());
  }
}

void Monitor::on_join(Rank peer) {
  const Membership& members = agent_.members();
  log_info(members.self().name,
           members.name(peer) + " has joined as rank " + std::to_string(members.info(peer).rank));
  if (tracer_) {
    tracer_->record(TraceKind::Join, Clock::now(), peer, 0, 0, members.name(peer) + " has joined");
  }
}

void Monitor::on_loss(Rank peer) {
  const Membership& members = agent_.members();
  log_info(members.self().name, members.describe_loss(peer));
  if (tracer_) {
    tracer_->record(TraceKind::Loss, Clock::now(), peer, 0, 0, members.describe_loss(peer));
  }
}

void Monitor::on_shutdown() {
  Phase serving = Phase::Serving;
  if (phase_.compare_exchange_strong(serving, Phase::AwaitingOthers)) {
    log_info(agent_.members().self().name, "is ready to stop, and serves until the group is too");
  }
}

void Monitor::begin_stop() {
  phase_ = Phase::Stopping;
  if (status_) {
    status_->leave_meeting_place();
  }
}

void Monitor::end_stop() {
  log_info(agent_.members().self().name, "has stopped");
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
