#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include <tensorcall/rpc/connect.h>
#include <tensorcall/transport/peer_table.h>

namespace tensorcall::detail {

/// Moves tensors of middling size between two processes that can read each other's memory.
///
/// TensorPipe makes the same one copy, but wakes four threads for it, which takes longer than
/// copying a megabyte. So the link carries a loan, which says where the tensors lie. The thread
/// that receives it copies them, and returns it. Few bytes may be on loan at a time, since small
/// calls wait behind that copying.
///
/// Any thread may `lend`. All else happens on the poller's loop.
class Lender {
 public:
  explicit Lender(const TransportConfig& config) : config_(config) {}

  /// The peer has shown that it can read this process's memory.
  void allow(Rank peer);
  bool is_allowed(Rank peer) { return accounts_[peer].seal != 0; }
  /// Takes the message and returns the loan to send in its place, or else leaves it alone.
  std::optional<Message> lend(Rank to, Message& message);
  /// The message that a loan stands for. Throws if its lender has gone or given this worker up.
  Message borrow(Bytes loan) const;
  void on_returned(Rank from, uint64_t serial);
  /// Recalls a peer's loans, for good.
  void drop(Rank peer);
  void close();

 private:
  struct Account {
    /// Read by the peer after the tensors. Zero says that they may have been freed meanwhile.
    std::atomic<uint64_t> seal = 0;

    std::mutex mutex;  // Guards the rest, and changes to the seal.
    uint64_t serial = 0;
    uint64_t bytes = 0;
    std::map<uint64_t, Message> lent;
  };

  const TransportConfig& config_;
  PeerTable<Account> accounts_;
};

}  // namespace tensorcall::detail
