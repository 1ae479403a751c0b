#pragma once

#include <array>
#include <atomic>
#include <optional>

#include <tensorcall/transport/peer_table.h>

namespace tensorcall::detail {

/// What a message takes of its sender's window.
struct Charge {
  /// Returns a charge of no bytes for a message that is not counted.
  static Charge of(const Message& message);

  Window window = Window::None;
  uint64_t bytes = 0;
  uint64_t bytes_per_credit = 0;
};

/// Counts the bytes in flight to and from each peer. A sender charges each call and reply to a
/// window, and the receiver credits the bytes once it has finished a call or received a reply.
/// Small calls have a window of their own, so that they never wait for large ones.
///
/// A credit carries the total so far, and is due every 16 MiB, or every quarter of a smaller
/// window. This class neither waits nor sends. Any thread may call any method.
class FlowControl {
 public:
  explicit FlowControl(uint64_t window_bytes) : window_bytes_(window_bytes) {}

  /// With `reserve`, the window counts as twice its size.
  bool has_room(Rank to, Window window, bool reserve = false);
  void charge(Rank to, Window window, Message& message);
  /// Frees a message's large tensors, and returns their bytes to the peer's window.
  void drop_blobs(Rank to, Message& message);
  void credit(Rank from, Window window, uint64_t total);

  /// Notes that a peer's message has been dealt with. Returns the credit for it, if one is due.
  std::optional<uint64_t> finish(Rank from, const Charge& charge);

 private:
  struct Account {
    // These count what this worker sends.
    std::atomic<uint64_t> charged = 0;
    std::atomic<uint64_t> credited = 0;
    // These count what it receives.
    std::atomic<uint64_t> finished = 0;
    std::atomic<uint64_t> reported = 0;
  };

  Account& account(Rank peer, Window window);

  const uint64_t window_bytes_;
  PeerTable<std::array<Account, 3>> accounts_;
};

}  // namespace tensorcall::detail
