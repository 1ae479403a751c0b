#pragma once

// A training step of a pipeline. Each micro-batch is one call from stage to stage: the request
// carries its activations forward, and the reply carries their gradients back.

#include <vector>

#include <tensorcall/train/pipeline/stage.h>

namespace tensorcall::detail {

/// Runs the pieces forward and backward in this thread's autograd context. Returns the sum of their
/// losses, each multiplied by its weight, and leaves the gradients of that sum in the context.
double run_training_step(const std::vector<RRef<PipelineStage>>& stages,
                         std::vector<MicroBatch> pieces, const std::vector<double>& weights,
                         bool recompute);

void add_training_step_functions(Registry& registry);

}  // namespace tensorcall::detail
