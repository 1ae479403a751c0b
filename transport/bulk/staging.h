#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <thread>
#include <variant>

#include <tensorcall/transport/peer_table.h>
#include <tensorcall/transport/transport.h>

namespace tensorcall::detail {

/// The most host memory that this process pins for staging. libtorch never unpins what it has
/// pinned, so this bounds what has ever been taken, and not only what is in use.
inline constexpr size_t kMostPinnedBytes = size_t{256} << 20U;

/// Returns at least `size` bytes of host memory for copies from this type of device. It is pinned,
/// which makes those copies faster, unless that would pass kMostPinnedBytes.
c10::Storage staging_memory(size_t size, c10::DeviceType type);

/// Holds a message with a device's tensors back until the device has computed them, and with it
/// what follows in its lane. The tensors then go to the transport as they are, or as copies on the
/// host if it has no channel for them.
///
/// A channel could wait for the device itself, but only by making the receiver's stream wait for
/// the sender's. That wait would never end if the sender died, and a failed kernel would be met
/// inside the channel. So a thread of this class waits instead. It polls, because a wait for one
/// event could be neither overtaken by another nor interrupted.
///
/// Any thread may call any method. `mutex_` guards the list. Only that thread uses its entries.
class Staging {
 public:
  /// Takes the blobs out of a message whose device has failed, for this cause.
  using OnFailure = std::function<void(Rank to, Message& message, const std::string& cause)>;

  Staging(Transport& transport, OnFailure on_failure)
      : transport_(transport), on_failure_(std::move(on_failure)) {}
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() { stop(); }

  /// Takes the message, to send it later, if it must wait.
  bool holds_back(Rank to, Message& message) {
    return (message.fence || count_ != 0) && take(to, message);
  }
  /// Drops what still waits. The transport is not used once this returns.
  void stop();

  uint64_t staged_bytes() const { return staged_bytes_; }
  bool has_staged_for(Rank peer) const { return served_.find(peer) != nullptr; }

 private:
  struct Entry {
    Rank to;
    uint64_t lane;
    Message message;
  };

  bool take(Rank to, Message& message);
  void run();
  /// Returns whether any message was ready.
  bool send_ready_messages(std::unique_lock<std::mutex>& lock);
  bool send_if_ready(Entry& entry);
  /// Replaces the blobs that are on a device by copies on the host.
  void stage(Rank to, Message& message);

  Transport& transport_;
  const OnFailure on_failure_;
  std::atomic<uint64_t> staged_bytes_ = 0;
  PeerTable<std::monostate> served_;
  std::atomic<size_t> count_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Entry> waiting_;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace tensorcall::detail
