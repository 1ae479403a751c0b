#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>

#include <tensorcall/agent/calls/service.h>
#include <tensorcall/transport/peer_table.h>

namespace tensorcall::detail {

/// Back-pressure. A sender counts each call and reply against a window for its peer. A call waits
/// while its window is full. A reply never does, since its thread or object serves others too:
/// while the window of replies is full, that peer's calls do not start. The peer gives the bytes
/// back when it is done with a call, and as soon as it has a reply. So the transport is always
/// read, and what is not counted always flows.
///
/// Small calls have a window of their own, so that they never wait for large ones. A credit carries
/// the total that was ever given back, and goes out every 16 MiB, or quarter of a smaller window.
///
/// Any thread may call any method. `mutex_` only serves the waiting.
class Windows final : public Service {
 public:
  static constexpr ServiceId kService = ServiceId::Windows;

  explicit Windows(AgentCore& agent) : agent_(agent) {}

  /// Zero for a message that is not counted.
  static Charge charge_of(const Message& message);

  /// Also true if waiting is of no use: this worker has stopped, or the message would be refused.
  /// With `reserve`, the window is twice its size.
  bool has_room(Rank to, Window window, bool reserve = false);
  /// Returns whether there was room in time.
  bool wait_for_room(Rank to, Window window, Deadline deadline, bool reserve = false);
  /// Returns whether the peer's window of replies is full. If it is, `resume` is called once it has
  /// room, with no lock held, and must not block.
  bool hold_until_replies_fit(Rank peer, Task resume);
  void charge(Rank to, Window window, Message& message);
  /// Takes them out of a message that may have been charged for them.
  void drop_blobs(Rank to, Message& message);
  void give_back(Rank from, const Charge& charge);

  void on_message(Inbound message) override;
  void on_peer_lost(Rank /*peer*/) override { wake(); }
  void on_peer_leaving(Rank /*peer*/) override { wake(); }
  void on_stop() override { wake(); }

 private:
  struct Account {
    // Of what this worker sends.
    std::atomic<uint64_t> charged = 0;
    std::atomic<uint64_t> credited = 0;
    // Of what it receives.
    std::atomic<uint64_t> finished = 0;
    std::atomic<uint64_t> reported = 0;
  };

  Account& account(Rank peer, Window window);
  void wake();
  /// Resumes what was held for the peer, or for any, if there is room now. Releases the lock.
  void resume_held(std::unique_lock<std::mutex> lock, std::optional<Rank> peer);
  void credit(Rank peer, Window window, uint64_t total);

  AgentCore& agent_;
  PeerTable<std::array<Account, 3>> accounts_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<Rank, Task> held_;
};

}  // namespace tensorcall::detail
