#pragma once

#include <atomic>
#include <mutex>

#include <tensorcall/agent/calls/messenger.h>

namespace tensorcall::detail {

/// Finds out how long a request was on its way, so that one whose deadline passed meanwhile, as
/// while this worker was paused, does not start.
///
/// A request says when its deadline is on its caller's clock. The offset of that clock is taken to
/// be zero at first, which is right on one host. If by it a request seems to have taken over an
/// eighth of its timeout, or less than no time, the offset may be wrong instead. The request then
/// waits while the caller is asked for the time. A measured offset includes the answer's way, so no
/// request is ever judged later than it is.
///
/// Any thread may call any method. `mutex_` guards the questions.
class PeerClocks final : public Service {
 public:
  PeerClocks(const Runtime& runtime, const Membership& members, Messenger& messenger)
      : runtime_(runtime), members_(members), messenger_(messenger) {}

  /// Returns how much later `local` is than what `remote` stands for on that peer's clock.
  Clock::duration lateness(Rank peer, Clock::time_point local, uint64_t remote);
  /// Returns a future that is done once the offset has been measured or the peer is lost.
  FuturePtr measure(Rank peer);

  void on_message(Inbound message) override;
  void on_peer_lost(Rank peer) override { close_question(peer); }
  void on_stop() override;

 private:
  enum class Kind : uint8_t { Question, Answer };
  struct Peer {
    std::atomic<uint64_t> offset = 0;
    /// This is set while a question is under way.
    FuturePtr answered;
  };

  void close_question(Rank peer);

  const Runtime& runtime_;
  const Membership& members_;
  Messenger& messenger_;
  std::mutex mutex_;
  PeerTable<Peer> peers_;
};

}  // namespace tensorcall::detail
