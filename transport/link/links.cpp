#include <algorithm>
#include <system_error>
#include <vector>

#include <tensorcall/base/log.h>
#include <tensorcall/transport/control_kind.h>
#include <tensorcall/transport/link/links.h>

namespace tensorcall::detail {
namespace {

constexpr std::chrono::seconds kHandshakeTimeout{30};

}  // namespace

Links::Links(Poller& poller, Transport::Receiver& receiver, const TransportConfig& config,
             std::string own_name, Credentials credentials, Descriptor listener)
    : poller_(poller),
      receiver_(receiver),
      config_(config),
      own_name_(std::move(own_name)),
      credentials_(std::move(credentials)),
      listener_(std::move(listener)) {
  poller_.watch(listener_, *this);
}

void Links::add_peer(Rank peer, Contact contact, bool nearby) {
  routes_[peer].contact = std::move(contact);
  routes_[peer].nearby = nearby;
  ++live_peers_;
}

std::shared_ptr<Link> Links::make_link(std::optional<Rank> peer) {
  return std::make_shared<Link>(static_cast<Link::Owner&>(*this), poller_, credentials_, peer);
}

bool Links::send(Rank to, const Message& message) {
  Route& route = routes_[to];
  route.heartbeat.note_sent();
  std::unique_lock lock(route.mutex);
  if (route.dropped) {
    return false;
  }
  if (!route.link) {
    route.link = make_link(to);
    poller_.post([this, to, link = route.link] { dial(to, link); });
  }
  const std::shared_ptr<Link> link = route.link;
  lock.unlock();
  return link->send(message);
}

void Links::dial(Rank peer, const std::shared_ptr<Link>& link) {
  const Route& route = routes_[peer];
  if (route.dropped) {
    return;
  }
  entries_[link.get()] = {link};
  try {
    link->start(start_connecting(route.contact.endpoint), route.nearby);
  } catch (const std::exception& error) {
    on_link_failed(*link, error.what());
  }
}

void Links::on_ready(bool /*readable*/, bool /*writable*/) {
  try {
    if (Descriptor socket = accept_from(listener_)) {
      const auto link = make_link(std::nullopt);
      link->start(std::move(socket), config_.same_host_shortcuts);
      entries_[link.get()] = {link, Clock::now() + kHandshakeTimeout};
      limit_unauthenticated();
    }
  } catch (const std::system_error&) {
    // Descriptors have most likely run out. The connection stays queued, and would spin the loop.
    poller_.forget(listener_);
    listener_paused_ = true;
  }
}

void Links::limit_unauthenticated() {
  const auto expiry = [](const auto& entry) { return entry.second.expiry; };
  const auto unauthenticated =
      std::ranges::count_if(entries_, [](Deadline when) { return when != kNoDeadline; }, expiry);
  const size_t allowed = config_.limits.max_unauthenticated_connections;
  if (std::cmp_greater(unauthenticated - static_cast<ptrdiff_t>(live_peers_), allowed)) {
    remove(*std::ranges::min_element(entries_, {}, expiry)->first);
  }
}

void Links::on_link_open(Link& link) {
  Entry& entry = entries_.at(&link);
  entry.expiry = kNoDeadline;
  Route& route = routes_[link.peer().value()];  // NOLINT(bugprone-unchecked-optional-access)
  if (route.dropped) {
    remove(link);
    return;
  }
  route.heartbeat.note_heard();
  log_debug(own_name_, "opened a " + to_string(link.kind()) + " link with " +
                           (route.contact.name.empty() ? "a new member" : route.contact.name));
  const std::scoped_lock lock(route.mutex);
  if (!route.link) {
    route.link = entry.link;
  }
  if (route.link == entry.link) {
    route.kind = link.kind();
  }
}

LinkKind Links::kind(Rank peer) const {
  const Route* route = routes_.find(peer);
  return route == nullptr ? LinkKind::None : route->kind.load();
}

void Links::on_link_message(Rank from, Message message) {
  routes_[from].heartbeat.note_heard();
  if (is_control(message, ControlKind::Ping)) {
    send(from, {make_header(ServiceId::Transport, ControlKind::Pong)});
  } else if (!is_control(message, ControlKind::Pong)) {
    receiver_.on_message(from, std::move(message));
  }
}

void Links::on_link_failed(Link& link, const std::string& cause) {
  const auto peer = link.peer();
  remove(link);
  if (peer) {
    drain(*peer);
    report_loss(*peer, cause);
  }
}

void Links::report_loss(Rank peer, const std::string& cause) {
  receiver_.on_peer_lost(peer, cause + " (" + routes_[peer].contact.endpoint.to_string() + ")");
}

void Links::on_ring_failed(Rank peer) {
  if (!std::exchange(reported_ring_failure_, true)) {
    const std::string& name = routes_[peer].contact.name;
    log_warning(own_name_, "cannot share memory with " + (name.empty() ? "a new member" : name) +
                               ", so small messages stay on a socket");
  }
}

void Links::drain(Rank peer) {
  std::vector<std::shared_ptr<Link>> links;  // A message can change the table.
  for (const auto& [link, entry] : entries_) {
    if (link->peer() == peer) {
      links.push_back(entry.link);
    }
  }
  for (const auto& link : links) {
    link->drain();
  }
}

void Links::remove(Link& link) {
  link.close();
  if (auto node = entries_.extract(&link)) {
    // The task keeps the link alive for the events that the poller already has in hand.
    poller_.post([link = std::move(node.mapped().link)] {});
  }
}

template <class Predicate>
void Links::remove_if(Predicate predicate) {
  for (auto next = entries_.begin(); next != entries_.end();) {
    if (const Entry& entry = (next++)->second; predicate(entry)) {
      remove(*entry.link);
    }
  }
}

void Links::drop(Rank peer) {
  {
    Route& route = routes_[peer];
    const std::scoped_lock lock(route.mutex);
    live_peers_ -= !route.dropped && !route.contact.name.empty() ? 1 : 0;
    route.dropped = true;
    route.link.reset();
  }
  remove_if([&](const Entry& entry) { return entry.link->peer() == peer; });
}

void Links::on_tick() {
  remove_if([now = Clock::now()](const Entry& entry) { return entry.expiry <= now; });
  for (const auto& [link, entry] : entries_) {
    link->on_tick();
  }
  routes_.for_each([this](Rank peer, Route& route) { check_heartbeat(peer, route); });
  if (listener_paused_) {
    try {
      poller_.watch(listener_, *this);
      listener_paused_ = false;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): tried at the next tick.
    }
  }
}

void Links::check_heartbeat(Rank peer, Route& route) {
  if (const std::scoped_lock lock(route.mutex); !route.link) {
    return;  // Whoever depends on a peer in any way has a link to it.
  }
  switch (route.heartbeat.tick(config_.heartbeat_timeout)) {
    case Heartbeat::Action::None:
      break;
    case Heartbeat::Action::Ping:
      send(peer, {make_header(ServiceId::Transport, ControlKind::Ping)});
      break;
    case Heartbeat::Action::Pong:
      send(peer, {make_header(ServiceId::Transport, ControlKind::Pong)});
      break;
    case Heartbeat::Action::GiveUp:
      report_loss(peer, Heartbeat::describe_silence(config_.heartbeat_timeout));
      break;
  }
}

void Links::close() {
  listener_ = Descriptor();
  routes_.for_each([this](Rank peer, Route&) { drop(peer); });
  remove_if([](const Entry&) { return true; });
}

}  // namespace tensorcall::detail
