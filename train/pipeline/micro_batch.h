#pragma once

// Cuts a batch into micro-batches, and joins their results.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/train/pipeline/stage_types.h>

namespace tensorcall::detail {

/// A registered function that the last stage applies to its result.
struct LossCall {
  std::string name;
  uint64_t id = 0;
  uint64_t signature_hash = 0;
  std::vector<Bundle> targets = {};
};

/// What one stage hands to the next.
struct MicroBatch {
  /// The result of the stage before, or for the first stage its part of argument 0.
  Bundle value = {};
  /// The parts of the pipeline's arguments, by place. Those that no later stage wants are empty.
  std::vector<Bundle> side_inputs = {};
  std::optional<LossCall> loss = {};
};

/// All the tensors of a micro-batch, in an order that sending it does not change.
std::vector<at::Tensor*> tensors_of(MicroBatch& batch);

struct CutBatch {
  std::vector<MicroBatch> pieces;
  /// How many rows each piece has.
  std::vector<int64_t> rows;
};

/// Cuts the arguments into at most that many pieces, whose sizes differ by at most one row. The
/// last `targets` of them go to `loss`. Throws a UsageError if their tensors disagree on the rows.
CutBatch cut_batch(std::vector<PipelineArgument> arguments, int64_t most_pieces,
                   const std::optional<LossCall>& loss = {}, size_t targets = 0);

/// Joins the tensors along their first dimensions. Throws a UsageError if the results differ in
/// anything else.
Bundle join_results(std::vector<Bundle> results);

}  // namespace tensorcall::detail
