#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include <tensorcall/transport/peer_table.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

/// Lets a peer find out whether it can read this process's memory, and finds there what it expects.
struct MemoryProbe {
  int32_t process = 0;
  uint64_t address = 0;
  std::string expected;

  bool succeeds() const;
};

/// Call this after wiping the marker that a probe points to. A peer that sees any later change to
/// this process's memory then sees the wipe too.
void publish_wipe();

/// Refuses tensors that were copied out of a sender that has wiped its marker meanwhile.
[[noreturn]] void throw_sender_gone();

/// Moves tensors of middling size between two processes that can read each other's memory.
///
/// TensorPipe makes the same one copy, but wakes four threads for it, which takes longer than
/// copying a megabyte. So the link carries an offer, which says where the tensors lie. The thread
/// that receives it copies them, and says so. Few bytes may be on offer at a time, since small
/// calls wait behind that copying.
///
/// Any thread may `offer`. All else happens on the poller's loop.
class DirectReads {
 public:
  explicit DirectReads(const TransportConfig& config) : config_(config) {}

  /// Enables offers to a peer that has shown that it can read this process's memory.
  void allow(Rank rank);
  bool is_allowed(Rank rank) { return peers_[rank].marker != 0; }
  /// Takes the message and returns the offer to send in its place, or else leaves it alone.
  std::optional<Message> offer(Rank to, Message& message);
  /// Copies the message that an offer describes. Throws if its sender is gone or has withdrawn it.
  Message read(Bytes offer) const;
  void on_done(Rank from, uint64_t serial);
  /// Withdraws the offers to a peer, for good.
  void drop(Rank rank);
  void close();

 private:
  struct Peer {
    /// The peer reads this after the tensors. Zero says that they may have been freed meanwhile.
    std::atomic<uint64_t> marker = 0;

    std::mutex mutex;  // Guards the rest, and changes to the marker.
    uint64_t serial = 0;
    uint64_t bytes = 0;
    std::map<uint64_t, Message> offered;
  };

  const TransportConfig& config_;
  PeerTable<Peer> peers_;
};

}  // namespace tensorcall::detail
