#pragma once

#include <map>
#include <mutex>
#include <vector>

#include <tensorcall/agent/calls/messenger.h>
#include <tensorcall/agent/calls/serial_set.h>

namespace tensorcall::detail {

/// Small one-way messages for bookkeeping, such as reference counts. Each takes effect exactly
/// once, in any order, even if the transport drops or repeats some: it is numbered, and sent again
/// until the peer acknowledges it or is lost. Any thread may call any method.
class Notices final : public Service {
 public:
  enum class Urgency : uint8_t {
    /// Something waits for it.
    Now,
    /// It only frees something, and so goes along with the others of the next moment.
    Soon
  };

  Notices(Runtime& runtime, const Membership& members, Messenger& messenger, const Routes& routes)
      : runtime_(runtime), members_(members), messenger_(messenger), routes_(routes) {}

  /// The service of that id on the peer gets `content` in `on_notice`.
  void post(Rank to, ServiceId service, const Bytes& content, Urgency urgency);

  void on_message(Inbound message) override;
  void on_peer_lost(Rank peer) override;
  bool idle() const override;

 private:
  struct Peer {
    /// Notices that are yet to be sent, as one message.
    Bytes batch;
    bool flush_scheduled = false;
    uint64_t posted = 0;
    std::map<uint64_t, Bytes> unacknowledged;
    bool resend_scheduled = false;
    /// Since the last resend. Only a silent peer is waited for longer and longer.
    bool has_acknowledged = false;
    SerialSet received;
    std::vector<uint64_t> to_acknowledge;
  };

  /// Sends the batch, and releases the lock.
  void flush(Rank to, std::unique_lock<std::mutex>& lock);
  void schedule_resend(Rank to, Duration delay);
  void resend(Rank to, uint64_t up_to, Duration delay);
  bool record_arrival(Rank from, uint64_t serial);
  void acknowledge(Rank to);

  Runtime& runtime_;
  const Membership& members_;
  Messenger& messenger_;
  const Routes& routes_;
  mutable std::mutex mutex_;
  PeerTable<Peer> peers_;
};

}  // namespace tensorcall::detail
