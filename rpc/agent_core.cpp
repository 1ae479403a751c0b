#include <c10/util/ScopeExit.h>

#include <tensorcall/rpc/agent_core.h>

namespace tensorcall::detail {

AgentCore::AgentCore(AgentConfig config, Registry registry, std::unique_ptr<Transport> transport)
    : Runtime({config.self.name, config.num_worker_threads, config.max_threads, config.rpc_timeout},
              *transport,
              [this](Rank caller) {
                return !server_.replies_fit(caller) &&
                       server_.hold_until_replies_fit(caller,
                                                      [this, caller] { pool().release(caller); });
              }),
      transport_(std::move(transport)),
      registry_(std::move(registry)),
      devices_(std::move(config.devices)),
      store_reservation_(std::move(config.store_reservation)),
      members_(config.rank, config.self, /*dynamic=*/config.directory != nullptr),
      monitor_(members_, std::move(config.monitor), [this] { return stats(); }),
      events_(*this, members_, std::move(config.callbacks),
              [this](Rank peer) {
                for (Service* service : services_) {
                  service->on_peer_joined(peer);
                }
              }),
      messenger_(*this, members_, *transport_, routes_, config.limits, std::move(config.buffers)),
      clocks_(*this, members_, messenger_),
      notices_(*this, members_, messenger_, routes_),
      client_(*this, members_, messenger_, devices_, registry_.exceptions()),
      server_(*this, members_, messenger_, clocks_, devices_, registry_),
      group_(config.directory
                 ? std::make_unique<DynamicGroup>(*this, members_, *transport_, messenger_, client_,
                                                  events_, std::move(config.directory))
                 : nullptr),
      graceful_stop_(*this, members_, messenger_, client_, group_.get(),
                     [this] { return idle_epoch(); }),
      gatherer_(*this, members_, server_, messenger_.limits()),
      deadlocks_(*this, members_, messenger_, client_, server_),
      references_(*this, members_, messenger_, server_, notices_, deadlocks_,
                  registry_.exceptions()),
      contexts_(*this, members_, messenger_, notices_, monitor_),
      names_(*this, members_, notices_),
      coordinator_(members_, messenger_, names_) {
  tracer_ = monitor_.tracer();
  config.status_endpoints.resize(config.workers.size());
  for (const WorkerInfo& worker : config.workers) {
    if (worker.rank != config.rank) {
      members_.introduce(worker.rank, worker, config.status_endpoints[worker.rank]);
      members_.admit(worker.rank);
    }
  }

  const auto add = [this](ServiceId id, Service* service) {
    routes_.services.at(static_cast<size_t>(id)) = service;
    if (service != nullptr && std::ranges::find(services_, service) == services_.end()) {
      services_.push_back(service);
    }
  };
  add(ServiceId::Client, &client_);
  add(ServiceId::Notices, &notices_);
  add(ServiceId::Stop, &graceful_stop_);
  add(ServiceId::Gather, &gatherer_);
  add(ServiceId::Credits, &messenger_);
  add(ServiceId::Server, &server_);
  add(ServiceId::Cancellations, &server_);
  add(ServiceId::Group, group_.get());
  add(ServiceId::RRef, &references_);
  add(ServiceId::Autograd, &contexts_);
  add(ServiceId::Clocks, &clocks_);
  add(ServiceId::Names, &names_);
  services_.push_back(&coordinator_);
  // Sharing a reference cannot be undone, so it is the last thing to be attached to a message.
  static_assert(ServiceId::RRef < ServiceId::Autograd);
}

void AgentCore::start() {
  transport_->start(*this);
  try {
    if (group_) {
      group_->join();
    }
  } catch (...) {
    stop_now();
    throw;
  }
  if (const std::scoped_lock lock(stop_mutex_); !stopped()) {
    monitor_.start(store_reservation_);
    mark_started();
  }
  events_.start();
}

void AgentCore::on_message(Rank from, Message message) {
  messenger_.receive(from, std::move(message));
}

void AgentCore::on_peer_lost(Rank peer, const std::string& cause) {
  const NoUserCode receiving(*this);
  const bool was_present = members_.standing(peer) == Membership::Standing::Present;
  members_.mark_lost(peer, cause);
  for (Service* service : services_) {
    service->on_peer_lost(peer);
  }
  if (was_present && !graceful_stop_.is_over()) {
    events_.report_loss(peer);
  }
}

void AgentCore::check_may_stop() {
  if (pool().owns_this_thread()) {
    throw UsageError("a handler or continuation cannot stop its own agent, which waits for it");
  }
}

void AgentCore::shutdown(Duration timeout) {
  check_may_stop();
  note_thread_count();
  const Deadline deadline = deadline_after(timeout);
  const std::scoped_lock one_at_a_time(shutdown_mutex_);
  const auto stop = c10::make_scope_exit([this] { stop_now(); });
  if (!stopped()) {
    monitor_.on_shutdown();
    gatherer_.refuse_new_rounds();
    if (group_) {
      coordinator_.on_leaving();
    }
    graceful_stop_.run(deadline);
  }
}

std::optional<uint64_t> AgentCore::idle_epoch() {
  // Work only ever passes from a call to a task, or back, by starting the one before the other
  // ends.
  const auto epoch = [this] { return pool().submitted() + client_.started(); };
  const uint64_t before = epoch();
  const bool idle = pool().idle() && std::ranges::all_of(services_, &Service::idle);
  return idle && epoch() == before ? std::optional(before) : std::nullopt;
}

void AgentCore::stop_now() {
  check_may_stop();
  std::unique_lock lock(stop_mutex_);
  if (!mark_stopped()) {
    return;
  }
  monitor_.begin_stop();
  store_reservation_ = Descriptor();
  messenger_.close();
  timers().stop();
  std::ranges::for_each(services_, &Service::on_stop);
  pool().stop();
  monitor_.end_stop();
  counts_forks_.reset();
  lock.unlock();  // A destructor that runs now may stop the agent again.
  std::ranges::for_each(services_, &Service::release);
  events_.release();
}

void AgentCore::freeze() {
  if (const std::unique_lock lock(stop_mutex_, std::try_to_lock); lock && !stopped()) {
    pool().freeze();
    timers().stop();
    messenger_.close();
    monitor_.freeze();
  }
}

Stats AgentCore::stats() {
  Stats stats;
  pool().add_stats(stats);
  monitor_.add_stats(stats);
  for (const Service* service : services_) {
    service->add_stats(stats);
  }
  return stats;
}

}  // namespace tensorcall::detail
