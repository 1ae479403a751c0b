#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <unordered_set>
#include <vector>

#include <c10/util/intrusive_ptr.h>

#include <tensorcall/wire/message.h>

namespace c10d {
class Backend;
class Work;
}  // namespace c10d

namespace tensorcall::detail {

/// A c10d backend, shared by the threads that send and receive on it.
struct SharedBackend {
  c10::intrusive_ptr<c10d::Backend> backend;
  /// Gloo's posting of a send or receive is not thread-safe.
  std::mutex posting;
};

/// Blocking transfers with one peer, which another thread can interrupt. A failure is an exception.
///
/// An interrupted transfer stays posted, and a frozen peer may yet wake up and finish it. So it is
/// kept until `release`, with the `owner` of its memory.
class Exchange {
 public:
  Exchange(SharedBackend& shared, Rank peer) : shared_(shared), peer_(peer) {}

  using Owner = std::shared_ptr<void>;

  Rank peer() const { return peer_; }
  void send(std::span<char> data, int tag, Owner owner);
  /// What the peer sends may be shorter than `room`. If it is longer, Gloo ends the process.
  void receive(std::span<char> room, int tag, Owner owner = nullptr);
  /// Starts a send of one byte, and waits for nothing. Call it once, before `interrupt`.
  void signal(int tag);
  /// Fails the transfers under way, and all later ones.
  void interrupt();
  /// Frees the transfers that were kept. It must be called before the backend is destroyed.
  void release() { kept_.clear(); }

 private:
  void transfer(bool sending, std::span<char> data, int tag, Owner owner);

  SharedBackend& shared_;
  const Rank peer_;
  std::mutex mutex_;  // Guards the rest.
  std::unordered_set<c10d::Work*> under_way_;
  bool interrupted_ = false;
  std::vector<Owner> kept_;
};

}  // namespace tensorcall::detail
