#include <algorithm>
#include <system_error>

#include <tensorcall/transport/tensorpipe/links.h>

namespace tensorcall::detail {
namespace {

constexpr std::chrono::seconds kHandshakeTimeout{30};
// Beyond one for each peer.
constexpr size_t kMaxStrangers = 128;

}  // namespace

Links::Links(Poller& poller, Transport::Receiver& receiver, Credentials credentials,
             Descriptor listener, std::vector<Endpoint> endpoints)
    : poller_(poller),
      receiver_(receiver),
      credentials_(std::move(credentials)),
      listener_(std::move(listener)),
      endpoints_(std::move(endpoints)),
      routes_(endpoints_.size()) {
  poller_.watch(listener_, *this);
}

std::shared_ptr<Link> Links::make_link(std::optional<Rank> peer) {
  return std::make_shared<Link>(static_cast<Link::Owner&>(*this), poller_, credentials_, peer);
}

void Links::send(Rank to, const Message& message) {
  Route& route = routes_[to];
  std::unique_lock lock(route.mutex);
  if (route.dropped) {
    return;
  }
  if (!route.link) {
    route.link = make_link(to);
    poller_.post([this, to, link = route.link] { dial(to, link); });
  }
  const std::shared_ptr<Link> link = route.link;
  lock.unlock();
  link->send(message);
}

void Links::dial(Rank peer, const std::shared_ptr<Link>& link) {
  if (routes_[peer].dropped) {  // Only the loop sets it.
    return;
  }
  entries_[link.get()] = {link};
  try {
    link->start(start_connecting(endpoints_[peer]));
  } catch (const std::system_error& error) {
    on_link_failed(*link, error.what());
  }
}

void Links::on_ready(bool /*readable*/, bool /*writable*/) {
  try {
    if (Descriptor socket = accept_from(listener_)) {
      const auto link = make_link(std::nullopt);
      link->start(std::move(socket));
      entries_[link.get()] = {link, Clock::now() + kHandshakeTimeout};
      limit_strangers();
    }
  } catch (const std::system_error&) {
    // Out of descriptors, most likely. The connection stays queued, and would spin the loop.
    poller_.forget(listener_);
    listener_paused_ = true;
  }
}

void Links::limit_strangers() {
  const auto expiry = [](const auto& entry) { return entry.second.expiry; };
  const auto strangers =
      std::ranges::count_if(entries_, [](Deadline when) { return when != kNoDeadline; }, expiry);
  if (std::cmp_greater(strangers, routes_.size() + kMaxStrangers)) {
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
  const std::scoped_lock lock(route.mutex);
  if (!route.link) {
    route.link = entry.link;
  }
}

void Links::on_link_message(Rank from, Message message) {
  receiver_.on_message(from, std::move(message));
}

void Links::on_link_failed(Link& link, const std::string& cause) {
  const auto peer = link.peer();
  remove(link);
  if (peer) {
    drain(*peer);
    receiver_.on_peer_lost(*peer, cause + " (" + endpoints_[*peer].to_string() + ")");
  }
}

void Links::drain(Rank peer) {
  for (const auto& [link, entry] : entries_) {
    if (link->peer() == peer) {
      link->drain();
    }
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
    route.dropped = true;
    route.link.reset();
  }
  remove_if([&](const Entry& entry) { return entry.link->peer() == peer; });
}

void Links::on_tick() {
  remove_if([now = Clock::now()](const Entry& entry) { return entry.expiry <= now; });
  if (listener_paused_) {
    try {
      poller_.watch(listener_, *this);
      listener_paused_ = false;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): tried at the next tick.
    }
  }
}

void Links::close() {
  listener_ = Descriptor();
  for (Rank peer = 0; peer < std::ssize(routes_); ++peer) {
    drop(peer);
  }
  remove_if([](const Entry&) { return true; });
}

}  // namespace tensorcall::detail
