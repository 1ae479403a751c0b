#include <utility>
#include <vector>

#include <tensorcall/agent/calls/call_format.h>
#include <tensorcall/agent/calls/peer_clocks.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

Clock::duration PeerClocks::lateness(Rank peer, Clock::time_point local, uint64_t remote) {
  return std::chrono::nanoseconds(
      static_cast<int64_t>(ticks_of(local) - remote - peers_[peer].offset));
}

FuturePtr PeerClocks::measure(Rank peer) {
  std::unique_lock lock(mutex_);
  if (FuturePtr under_way = peers_[peer].answered) {
    return under_way;
  }
  auto answered = std::make_shared<FutureState>();
  peers_[peer].answered = answered;
  lock.unlock();
  // Both flags are set before the questions are closed, so this one is closed there or here.
  if (runtime_.stopped() || members_.is_lost(peer)) {
    close_question(peer);
  } else {
    messenger_.send(peer, {make_header(ServiceId::Clocks, Kind::Question)});
  }
  return answered;
}

void PeerClocks::on_message(Inbound message) {
  const Header& header = message.in.header();
  if (static_cast<Kind>(header.kind) == Kind::Question) {
    messenger_.send(message.from,
                    {make_header(ServiceId::Clocks, Kind::Answer, ticks_of(Clock::now()))});
  } else {
    peers_[message.from].offset = ticks_of(Clock::now()) - header.id;
    close_question(message.from);
  }
}

void PeerClocks::close_question(Rank peer) {
  std::unique_lock lock(mutex_);
  const FuturePtr answered = std::exchange(peers_[peer].answered, nullptr);
  lock.unlock();
  if (answered) {
    answered->set_value({});
  }
}

void PeerClocks::on_stop() {
  std::vector<Rank> peers;
  std::unique_lock lock(mutex_);
  peers_.for_each([&](Rank rank, const Peer&) { peers.push_back(rank); });
  lock.unlock();
  for (const Rank peer : peers) {
    close_question(peer);
  }
}

}  // namespace tensorcall::detail
