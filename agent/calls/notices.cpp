#include <algorithm>

#include <tensorcall/agent/calls/notices.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

enum class NoticeKind : uint8_t { Notice, Acknowledgement };

constexpr std::chrono::milliseconds kBatchDelay{2};
constexpr size_t kFullBatchBytes = 2048;
// Acknowledgements wait a little, so that one message serves many notices.
constexpr std::chrono::milliseconds kAcknowledgementDelay{5};
constexpr std::chrono::milliseconds kFirstResendDelay{100};
constexpr std::chrono::milliseconds kLongestResendDelay{2000};
// Keeps what a slow peer is sent again from adding much to its load.
constexpr size_t kMostResentAtOnce = 256;

Message notice_message(uint64_t serial, Bytes body) {
  return {make_header(ServiceId::Notices, NoticeKind::Notice, serial), std::move(body)};
}

}  // namespace

void Notices::post(Rank to, ServiceId service, const Bytes& content, Urgency urgency) {
  const Bytes notice = pack(std::pair(service, content));
  std::unique_lock lock(mutex_);
  if (runtime_.stopped() || members_.is_lost(to)) {
    return;
  }
  Peer& peer = peers_[to];
  peer.batch += notice;
  if (urgency == Urgency::Now || peer.batch.size() >= kFullBatchBytes) {
    flush(to, lock);
  } else if (!std::exchange(peer.flush_scheduled, true)) {
    runtime_.timers().schedule(Clock::now() + kBatchDelay, [this, to] {
      std::unique_lock relock(mutex_);
      peers_[to].flush_scheduled = false;
      flush(to, relock);
    });
  }
}

void Notices::flush(Rank to, std::unique_lock<std::mutex>& lock) {
  Peer& peer = peers_[to];
  if (peer.batch.empty()) {
    return;
  }
  Bytes body = std::exchange(peer.batch, {});
  const uint64_t serial = ++peer.posted;
  peer.unacknowledged.emplace(serial, body);
  if (!peer.resend_scheduled) {
    schedule_resend(to, kFirstResendDelay);
  }
  lock.unlock();
  messenger_.send(to, notice_message(serial, std::move(body)));
}

void Notices::schedule_resend(Rank to, Duration delay) {
  Peer& peer = peers_[to];
  peer.resend_scheduled = true;
  runtime_.timers().schedule(Clock::now() + delay,
                             [this, to, up_to = peer.posted, delay] { resend(to, up_to, delay); });
}

void Notices::resend(Rank to, uint64_t up_to, Duration delay) {
  std::vector<Message> overdue;
  {
    const std::scoped_lock lock(mutex_);
    Peer& peer = peers_[to];
    for (const auto& [serial, body] : peer.unacknowledged) {
      if (serial > up_to || overdue.size() == kMostResentAtOnce) {
        break;
      }
      overdue.push_back(notice_message(serial, body));
    }
    peer.resend_scheduled = false;
    const bool is_responsive = std::exchange(peer.has_acknowledged, false) || overdue.empty();
    if (!peer.unacknowledged.empty()) {
      schedule_resend(to, is_responsive ? Duration(kFirstResendDelay)
                                        : std::min<Duration>(delay * 3 / 2, kLongestResendDelay));
    }
  }
  for (Message& message : overdue) {
    messenger_.send(to, std::move(message));
  }
}

void Notices::on_message(Inbound message) {
  Reader& in = message.in;
  if (static_cast<NoticeKind>(in.header().kind) == NoticeKind::Acknowledgement) {
    const auto serials = unpack<std::vector<uint64_t>>(in);
    const std::scoped_lock lock(mutex_);
    Peer& peer = peers_[message.from];
    peer.has_acknowledged = true;
    for (const uint64_t serial : serials) {
      peer.unacknowledged.erase(serial);
    }
  } else if (record_arrival(message.from, in.header().id)) {
    while (in.remaining() != 0) {
      auto [service, content] = in.read<std::pair<ServiceId, Bytes>>();
      Reader notice(Message{{}, std::move(content)});
      routes_.at(service).on_notice(message.from, notice);
    }
  }
}

bool Notices::record_arrival(Rank from, uint64_t serial) {
  const std::scoped_lock lock(mutex_);
  Peer& peer = peers_[from];
  if (peer.to_acknowledge.empty()) {
    runtime_.timers().schedule(Clock::now() + kAcknowledgementDelay,
                               [this, from] { acknowledge(from); });
  }
  peer.to_acknowledge.push_back(serial);
  return peer.received.insert(serial);
}

void Notices::acknowledge(Rank to) {
  std::unique_lock lock(mutex_);
  const auto serials = std::exchange(peers_[to].to_acknowledge, {});
  lock.unlock();
  messenger_.send(to,
                  {make_header(ServiceId::Notices, NoticeKind::Acknowledgement), pack(serials)});
}

void Notices::on_peer_lost(Rank peer) {
  const std::scoped_lock lock(mutex_);
  peers_[peer].batch.clear();
  peers_[peer].unacknowledged.clear();
}

bool Notices::idle() const {
  const std::scoped_lock lock(mutex_);
  bool idle = true;
  peers_.for_each([&](Rank, const Peer& peer) {
    idle = idle && peer.batch.empty() && peer.unacknowledged.empty();
  });
  return idle;
}

}  // namespace tensorcall::detail
