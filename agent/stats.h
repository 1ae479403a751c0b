#pragma once

#include <cstddef>

#include <tensorcall/transport/transport.h>

namespace tensorcall {

/// A worker's counters at one moment.
struct Stats {
  /// Calls made here that have no reply yet.
  size_t pending_calls = 0;
  /// Values that live here behind references.
  size_t owned_rrefs = 0;
  /// References held here, to anyone's values. Copies of one RRef count once.
  size_t held_rrefs = 0;
  size_t autograd_contexts = 0;
  /// How many handlers may run at once.
  int num_worker_threads = 0;
  /// The pool's threads, those that wait or sleep included.
  int live_threads = 0;
  Traffic traffic;
};

}  // namespace tensorcall
