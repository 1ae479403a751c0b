#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include <tensorcall/base/endpoint.h>

// A forked child has copies of its parent's descriptors and locks, and none of its other threads.
// While it holds a socket, peers cannot see the parent die and the port stays taken. So a fork
// handler replaces each descriptor that is withheld here by /dev/null. The number stays in use, so
// an inherited object that closes it cannot hit a file that the child has opened since.
//
// Any thread may call anything here.

namespace tensorcall::detail {

/// Makes `fork` wait while it is held. Its holder must not block, take another lock of ours, close
/// a `Descriptor`, or call anything else of this file but `fork_depth` and `withhold_locked`.
[[nodiscard]] std::unique_lock<std::mutex> lock_out_fork();

/// Returns how many forks lie between the process that loaded the library and this one.
uint64_t fork_depth();

/// This process's one `T`, which is never destroyed. A forked child gets a new one, since another
/// thread may have been changing the parent's.
template <class T>
T& process_local() {
  struct Slot {
    uint64_t depth = fork_depth();
    Slot* parents = nullptr;  // Keeps the parent's reachable, for leak checkers.
    T value = {};
  };
  static constinit std::atomic<Slot*> current = nullptr;
  Slot* slot = current;
  if (slot == nullptr || slot->depth != fork_depth()) {
    auto fresh = std::make_unique<Slot>();
    fresh->parents = slot;
    if (current.compare_exchange_strong(slot, fresh.get())) {
      slot = fresh.release();
    }
  }
  return slot->value;
}

/// Withholds a descriptor that the caller has opened under `lock_out_fork`, and still holds that.
void withhold_locked(int fd);
/// Closes any descriptor, and forgets it if it was withheld.
void close_descriptor(int fd);

/// Withholds a socket that a library has opened for us, also from programs that this one runs.
void withhold(const TcpSocket& socket);

/// A rule for children, which holds until its last copy is destroyed.
using ForkRule = std::shared_ptr<void>;

// Gloo opens sockets on its own threads, and never tells their numbers. These two rules find such
// sockets by their addresses.

/// Withholds the TCP listener at this endpoint, and the connections that it has accepted.
[[nodiscard]] ForkRule withhold_sockets_at(const Endpoint& local);
/// Withholds the TCP connections to this endpoint.
[[nodiscard]] ForkRule withhold_sockets_to(const Endpoint& peer);

/// Each child runs `action` before `fork` returns there. It must not throw.
[[nodiscard]] ForkRule run_in_children(std::function<void()> action);

}  // namespace tensorcall::detail
