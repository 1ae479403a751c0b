#include <algorithm>

#include <tensorcall/base/log.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/links.h>

namespace tensorcall::detail {

Links::Links(Poller& poller, Port& port, Transport::Receiver& receiver,
             const TransportConfig& config, std::string own_name, Rank own_rank)
    : poller_(poller),
      port_(port),
      receiver_(receiver),
      config_(config),
      own_name_(std::move(own_name)),
      own_rank_(own_rank) {}

std::shared_ptr<Link> Links::link_to(Rank peer, bool dials) {
  Route& route = routes_[peer];
  const std::scoped_lock lock(route.mutex);
  if (!route.link && !route.dropped) {
    route.link = std::make_shared<Link>(static_cast<Link::Owner&>(*this), poller_, own_rank_, peer);
    route.heartbeat.note_heard();  // Its silence counts from here.
    poller_.post([this, peer] {
      if (auto link = existing_link(peer)) {
        watched_.emplace(peer, std::move(link));
      }
    });
    if (dials) {
      port_.dial(peer, kPurpose, 0);
    }
  }
  return route.link;
}

std::shared_ptr<Link> Links::existing_link(Rank peer) {
  Route& route = routes_[peer];
  const std::scoped_lock lock(route.mutex);
  return route.link;
}

bool Links::send(Rank to, const Message& message) {
  const std::shared_ptr<Link> link = link_to(to, /*dials=*/true);
  return link && link->send(message);
}

bool Links::send_bulk(Rank to, Message& message) {
  const std::shared_ptr<Link> link = existing_link(to);
  return link && link->send_bulk(message);
}

void Links::flush() {
  for (const auto& [peer, link] : watched_) {
    link->flush();
  }
}

void Links::on_connection(std::shared_ptr<Connection> connection) {
  const Rank peer = connection->terms().peer;
  if (const std::shared_ptr<Link> link = link_to(peer, /*dials=*/false)) {
    routes_[peer].heartbeat.note_heard();
    routes_[peer].trouble.clear();
    link->attach(std::move(connection));
  }
}

void Links::on_dial_failed(Rank peer, const std::string& cause, bool is_final) {
  routes_[peer].trouble = cause;
  if (is_final) {
    drain(peer);
    on_link_failed(peer, cause);
  }
}

std::string Links::name_of_peer(Rank peer) {
  const std::string& name = routes_[peer].contact.name;
  return name.empty() ? "a new member" : name;
}

void Links::on_link_open(Link& link) {
  routes_[link.peer()].kind = link.kind();
  log_debug(own_name_,
            "opened a " + to_string(link.kind()) + " link with " + name_of_peer(link.peer()));
}

LinkKind Links::kind(Rank peer) const {
  const Route* route = routes_.find(peer);
  return route == nullptr ? LinkKind::None : route->kind.load();
}

Message Links::make_room_for(Manifest manifest) {
  Message message =
      make_room(std::move(manifest), *config_.buffers,
                std::min<uint64_t>(config_.limits.max_message_bytes, kMostPromptBulkBytes));
  if (bulk_bytes_of(message) > kMostPromptBulkBytes) {
    Reader::fail("it has more bulk than a link carries");
  }
  return message;
}

void Links::on_link_message(Rank from, Message message) {
  routes_[from].heartbeat.note_heard();
  if (is_control(message, ControlKind::Ping)) {
    routes_[from].heartbeat.note_ping();
    send(from, {make_header(ServiceId::Transport, ControlKind::Pong)});
  } else if (!is_control(message, ControlKind::Pong)) {
    receiver_.on_message(from, std::move(message));
  }
}

void Links::on_link_bulk(Rank from) {
  routes_[from].heartbeat.note_heard();
}

void Links::on_link_broken(Rank peer, uint64_t generation) {
  log_debug(own_name_, "dials " + name_of_peer(peer) + ", since their connection has ended");
  port_.dial(peer, kPurpose, generation);
}

void Links::on_link_failed(Rank peer, const std::string& cause) {
  receiver_.on_peer_lost(peer, cause + " (" + routes_[peer].contact.endpoint.to_string() + ")");
}

void Links::on_ring_failed(Rank peer) {
  if (!std::exchange(reported_ring_failure_, true)) {
    log_warning(own_name_, "cannot share memory with " + name_of_peer(peer) +
                               ", so small messages stay on a socket");
  }
}

void Links::drain(Rank peer) {
  if (const std::shared_ptr<Link> link = existing_link(peer)) {
    link->drain();
  }
}

void Links::drop(Rank peer) {
  Route& route = routes_[peer];
  std::unique_lock lock(route.mutex);
  route.dropped = true;
  const std::shared_ptr<Link> link = std::exchange(route.link, nullptr);
  lock.unlock();
  watched_.erase(peer);
  if (link) {
    link->close();
    // The task keeps the link alive for the events that the poller already has in hand.
    poller_.post([link] {});
  }
}

Deadline Links::on_tick() {
  Deadline next_tick = Clock::now() + Heartbeat::interval_for(config_.heartbeat_timeout);
  for (auto next = watched_.begin(); next != watched_.end();) {
    const Rank peer = next->first;
    next->second->on_tick();
    check_heartbeat(peer);
    next_tick = std::min(next_tick, routes_[peer].heartbeat.next_check());
    next = watched_.upper_bound(peer);  // A loss changes the table.
  }
  return next_tick;
}

void Links::check_heartbeat(Rank peer) {
  Route& route = routes_[peer];
  switch (route.heartbeat.check(config_.heartbeat_timeout)) {
    case Heartbeat::Action::None:
      break;
    case Heartbeat::Action::Ping:
      send(peer, {make_header(ServiceId::Transport, ControlKind::Ping)});
      break;
    case Heartbeat::Action::GiveUp:
      on_link_failed(
          peer, Heartbeat::describe_silence(config_.heartbeat_timeout) +
                    (route.trouble.empty() ? "" : ", and dialing it failed: " + route.trouble));
      break;
  }
}

void Links::close() {
  routes_.for_each([this](Rank peer, Route&) { drop(peer); });
}

}  // namespace tensorcall::detail
