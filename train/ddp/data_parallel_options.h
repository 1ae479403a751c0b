#pragma once

#include <cstddef>

namespace tensorcall {

/// All replicas must have the same.
struct DataParallelOptions {
  /// A bucket of gradients leaves once it holds this many bytes. The first leaves at 1 MiB, or at
  /// this if it is less.
  size_t bucket_bytes = size_t{25} << 20U;
  /// Whether buffers, such as batch norm's statistics, are made equal at the start and after each
  /// backward pass. Off, each replica keeps its own.
  bool broadcast_buffers = true;
  /// What a sum of gradients is divided by while some replicas wait in `join`: off, the number of
  /// all replicas; on, the number of those still training.
  bool average_over_training_ranks = false;
};

}  // namespace tensorcall
