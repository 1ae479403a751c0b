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

/// Page-locked host memory, which devices of this type copy to and from without the host's help.
Blob allocate_pinned(size_t size, c10::DeviceType type);

/// Sends a device's tensors by way of the host, where the transport has no channel for them.
///
/// The copies are only queued, so that no sender waits for its device. A thread of this class holds
/// each message back until they are done, and with it what follows in its lane. It polls, because a
/// wait for one event could be neither overtaken by another nor interrupted.
///
/// Any thread may call any method. `mutex_` guards the list. Its entries are the thread's.
class Staging {
 public:
  /// Takes the blobs out of a message whose device has failed, for this cause.
  using OnFailure = std::function<void(Rank to, Message& message, const std::string& cause)>;

  Staging(Transport& transport, OnFailure on_failure)
      : transport_(transport), on_failure_(std::move(on_failure)) {}
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() { stop(); }

  /// Replaces the blobs that are on a device by copies in pinned memory, and the fence by theirs.
  void stage(Rank to, Message& message);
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
  /// Returns whether there were any.
  bool send_ready_messages(std::unique_lock<std::mutex>& lock);
  bool send_if_ready(Entry& entry);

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
