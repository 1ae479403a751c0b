#include <c10/util/ScopeExit.h>

#include <tensorcall/agent/agent.h>
#include <tensorcall/agent/calls/callee.h>
#include <tensorcall/agent/calls/client.h>
#include <tensorcall/agent/calls/flow_control.h>
#include <tensorcall/agent/calls/notices.h>
#include <tensorcall/agent/calls/peer_clocks.h>
#include <tensorcall/agent/calls/server.h>
#include <tensorcall/agent/group/dynamic_group.h>
#include <tensorcall/agent/group/gatherer.h>
#include <tensorcall/agent/group/graceful_stop.h>
#include <tensorcall/agent/runtime/live_agents.h>
#include <tensorcall/agent/runtime/waiting.h>
#include <tensorcall/agent/telemetry/tracer.h>
#include <tensorcall/base/log.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

thread_local AgentCore* agent_without_user_code = nullptr;

struct Section {
  ServiceId service;
  Bytes content;
};

void add_trailer(Message& message, const Bytes& trailer) {
  message.header.trailer_size = static_cast<uint32_t>(trailer.size());
  message.body += trailer;
}

}  // namespace

NoUserCode::NoUserCode(AgentCore& agent) : outer_(std::exchange(agent_without_user_code, &agent)) {}

NoUserCode::~NoUserCode() {
  agent_without_user_code = outer_;
}

AgentCore* NoUserCode::agent() {
  return agent_without_user_code;
}

AgentCore::AgentCore(AgentConfig config, Registry registry, std::unique_ptr<Transport> transport)
    : members_(config.rank, config.self, config.workers.empty()),
      events_(*this, std::move(config.callbacks)),
      store_reservation_(std::move(config.store_reservation)),
      registry_(std::move(registry)),
      limits_(config.limits),
      devices_(std::move(config.devices)),
      buffers_(std::move(config.buffers)),
      rpc_timeout_(config.rpc_timeout),
      transport_(std::move(transport)),
      staging_(*transport_, std::bind_front(&AgentCore::on_device_failed, this)),
      caller_spinner_(*transport_),
      pool_spinner_(*transport_),
      pool_(
          config.num_worker_threads, config.max_threads,
          [this](c10::function_ref<bool()> ready) { pool_spinner_.spin_until(ready); },
          [this](Rank caller) {
            auto& windows = service<Windows>();
            return !windows.has_room(caller, Window::Replies) &&
                   windows.hold_until_replies_fit(caller,
                                                  [this, caller] { pool_.release(caller); });
          }),
      monitor_(*this, std::move(config.monitor)) {
  config.status_endpoints.resize(config.workers.size());
  for (const WorkerInfo& worker : config.workers) {
    if (worker.rank != rank()) {
      members_.introduce(worker.rank, worker, config.status_endpoints[worker.rank]);
      members_.admit(worker.rank);
    }
  }
  install<Caller>();
  install<Callee>();
  install<Notices>();
  install<GracefulStop>();
  install<Gatherer>();
  install<Windows>();
  install<OpenRequests>();
  install<PeerClocks>();
}

AgentCore::~AgentCore() = default;

template <class F>
void AgentCore::for_each_service(F visit) const {
  for (const auto& service : services_) {
    if (service) {
      visit(*service);
    }
  }
}

Service& AgentCore::service(ServiceId id) const {
  const auto index = static_cast<size_t>(id);
  if (index >= services_.size() || !services_[index]) {
    Reader::fail("it is for an unknown service");
  }
  return *services_[index];
}

void AgentCore::start() {
  transport_->start(*this);
  try {
    if (members_.dynamic()) {
      service<DynamicGroup>().join();
    }
  } catch (...) {
    stop_now();
    throw;
  }
  if (const std::scoped_lock lock(teardown_); !stopped_) {
    monitor_.start(store_reservation_);
  }
  add_live_agent(shared_from_this());
  events_.start();
}

void AgentCore::check_may_stop() const {
  if (pool_.owns_this_thread()) {
    throw UsageError("a handler or continuation cannot stop its own agent, which waits for it");
  }
}

void AgentCore::shutdown(Duration timeout) {
  check_may_stop();
  note_thread_count();
  const Deadline deadline = deadline_after(timeout);
  const std::scoped_lock one_at_a_time(graceful_stop_);
  const auto teardown = c10::make_scope_exit([this] { stop_now(); });
  if (!stopped_) {
    monitor_.on_shutdown();
    service<Gatherer>().refuse_new_rounds();
    service<GracefulStop>().run(deadline);
  }
}

void AgentCore::stop_now() {
  check_may_stop();
  std::unique_lock lock(teardown_);
  if (stopped_.exchange(true)) {
    return;
  }
  remove_live_agent(*this);
  monitor_.begin_stop();
  store_reservation_ = Descriptor();
  staging_.stop();
  transport_->close();
  timers_.stop();
  for_each_service([](Service& service) { service.on_stop(); });
  pool_.stop();
  monitor_.end_stop();
  marks_forks_.reset();
  lock.unlock();  // A destructor that runs now may stop the agent again.
  for_each_service([](Service& service) { service.release(); });
  events_.release();
}

void AgentCore::freeze() {
  if (const std::unique_lock lock(teardown_, std::try_to_lock); lock && !stopped_) {
    pool_.freeze();
    timers_.stop();
    staging_.stop();
    transport_->close();
    monitor_.freeze();
  }
}

void AgentCore::check_running() const {
  fork_guard_.check("Agent");
  if (stopped_) {
    throw UsageError("the agent of " + members_.self().name + " has stopped", members_.self().name);
  }
}

void AgentCore::set_rpc_timeout(Duration timeout) {
  deadline_after(timeout);
  rpc_timeout_ = timeout;
}

Stats AgentCore::stats() const {
  Stats stats;
  pool_.add_stats(stats);
  monitor_.add_stats(stats);
  stats.traffic = transport_->traffic();
  stats.traffic.staged_bytes = staging_.staged_bytes();
  for_each_service([&](const Service& service) { service.add_stats(stats); });
  return stats;
}

std::optional<uint64_t> AgentCore::idle_epoch() const {
  // Work only ever passes from a call to a task, or back, by starting the one before the other
  // ends.
  const auto epoch = [this] { return pool_.submitted() + service<Caller>().started(); };
  const uint64_t before = epoch();
  bool idle = pool_.idle();
  for_each_service([&](const Service& service) { idle = idle && service.idle(); });
  return idle && epoch() == before ? std::optional(before) : std::nullopt;
}

void AgentCore::route_device_tensors(Rank to, Message& message) {
  if (to == rank()) {
    // The two sides share their devices' memory, so they are ordered as a local call would be.
    message.fence = Fence(devices_in_use(), message.device_storages());
  } else if (message.has_device_blobs()) {
    message.fence = Fence({}, message.device_storages());
  }
}

// The receiver finds the data missing, and so fails the call at once.
void AgentCore::on_device_failed(Rank to, Message& message, const std::string& cause) {
  log_warning(members_.self().name, "a device failed before its tensors could be sent: " + cause);
  service<Windows>().drop_blobs(to, message);
}

Writer AgentCore::make_writer() const {
  Writer out(limits_);
  out.set_allocator(allocate_);
  return out;
}

Message AgentCore::finish(Writer out, Rank to, const CallScope& scope) {
  route_device_tensors(to, out.message());
  std::vector<Section> sections;
  for (size_t id = kLastAttachingService; id >= kFirstAttachingService; --id) {
    if (Bytes content = services_[id] ? services_[id]->attach(out, to, scope) : Bytes();
        !content.empty()) {
      sections.push_back({static_cast<ServiceId>(id), std::move(content)});
    }
  }
  Message message = std::move(out).take();
  const Bytes trailer = sections.empty() ? Bytes() : pack(sections);
  try {
    add_trailer(message, trailer);
    buffers_->snapshot(message);
  } catch (const std::bad_alloc&) {
    // What is attached waits for the peer, so it goes alone, as the reply to no call.
    Message remains{make_header(ServiceId::Caller, ReplyKind::Value)};
    add_trailer(remains, trailer);
    send(to, std::move(remains));
    throw;
  }
  return message;
}

void AgentCore::trace_transfer(TraceKind kind, Rank peer, const Message& message) {
  if (const auto name = service(message.header.service).transfer_name(message); !name.empty()) {
    monitor_.tracer()->record(kind, Clock::now(), peer, message.header.id, message.total_bytes(),
                              name);
  }
}

void AgentCore::send(Rank to, Message message) {
  if (monitor_.tracer() != nullptr) [[unlikely]] {
    trace_transfer(TraceKind::TransferSent, to, message);
  }
  if (to != rank()) {
    if (!staging_.holds_back(to, message)) {
      transport_->send(to, std::move(message));
    }
  } else if (!stopped_) {
    buffers_->snapshot(message);
    on_message(to, std::move(message));
  }
}

void AgentCore::run_user_code(Task task) {
  if (NoUserCode::agent() != nullptr) {
    pool_.submit(std::move(task));
  } else {
    task();
  }
}

void AgentCore::run_on_pool(Task task) {
  pool_.submit([task = std::move(task), agent = shared_from_this()]() mutable {
    const ScopeGuard guard(scope_for(std::move(agent)));
    task();
  });
}

void AgentCore::on_message(Rank from, Message message) {
  const NoUserCode receiving(*this);
  try {
    Service& receiver = service(message.header.service);
    if (monitor_.tracer() != nullptr) [[unlikely]] {
      trace_transfer(TraceKind::TransferReceived, from, message);
    }
    Inbound inbound{from, Windows::charge_of(message), message.total_bytes(),
                    Reader(std::move(message), limits_)};
    open_attachments(inbound);
    receiver.on_message(std::move(inbound));
  } catch (const std::exception& error) {
    log_warning(members_.self().name,
                "dropped a message from " + members_.name(from) + ": " + error.what());
  }
}

void AgentCore::open_attachments(Inbound& message) const {
  if (const std::string_view trailer = message.in.trailer(); !trailer.empty()) {
    for (Section& section : unpack<std::vector<Section>>(Bytes(trailer))) {
      Reader in(Message{{}, std::move(section.content)});
      service(section.service).detach(in, message);
    }
  }
}

void AgentCore::check_member(int64_t rank) {
  if (members_.dynamic() && rank >= 0 && rank < kMaxRanks && !members_.contains(rank)) {
    transport_->drop_peer(static_cast<Rank>(rank), "the two could not reach each other");
  } else {
    members_.check_known(rank);
  }
}

void AgentCore::note_leaving(Rank peer) {
  const bool was_present = members_.standing(peer) == Membership::Standing::Present;
  if (members_.takes_calls(peer)) {
    members_.mark_leaving(peer);
    for_each_service([&](Service& service) { service.on_peer_leaving(peer); });
  }
  if (was_present) {
    monitor_.on_loss(peer);
    events_.post_loss({members_.info(peer), members_.describe_loss(peer), true});
  }
}

void AgentCore::on_peer_lost(Rank peer, const std::string& cause) {
  const NoUserCode receiving(*this);
  const bool was_present = members_.standing(peer) == Membership::Standing::Present;
  members_.mark_lost(peer, cause);
  for_each_service([&](Service& service) { service.on_peer_lost(peer); });
  if (was_present && !service<GracefulStop>().is_over()) {
    monitor_.on_loss(peer);
    events_.post_loss({members_.info(peer), members_.describe_loss(peer)});
  }
}

}  // namespace tensorcall::detail
