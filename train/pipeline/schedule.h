#pragma once

#include <algorithm>
#include <cstdint>

namespace tensorcall::detail {

/// The order of one stage's work in a training step: one forward, one backward (1F1B). A stage
/// first runs one forward pass for itself and one for each later stage, which fills the pipeline.
/// From then on it alternates, so it never holds the activations of more micro-batches than that.
struct OneForwardOneBackward {
  int64_t micro_batches = 0;
  /// This stage and all later ones.
  int64_t stages_left = 0;

  int64_t slots() const { return 2 * micro_batches; }
  int64_t forward_slot(int64_t micro_batch) const {
    return micro_batch + std::max<int64_t>(0, micro_batch - stages_left + 1);
  }
  int64_t backward_slot(int64_t micro_batch) const {
    return micro_batch + std::min(micro_batch + stages_left, micro_batches);
  }
};

}  // namespace tensorcall::detail
