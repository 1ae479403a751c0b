#pragma once

// Works out which value goes to which parameter of each stage, and refuses what does not fit.
// Every error here is a UsageError.

#include <cstdint>
#include <optional>
#include <vector>

#include <tensorcall/train/pipeline/stage_types.h>

namespace tensorcall::detail {

class Wiring {
 public:
  /// Adds a stage after the others. `side_inputs` are the places of the arguments that it wants.
  /// Without them it gets as many as it has parameters for, from argument 1 on.
  void add_stage(const StageSignature& signature, std::optional<std::vector<uint64_t>> side_inputs);

  const std::vector<uint64_t>& side_inputs(size_t stage) const {
    return stages_[stage].side_inputs;
  }
  /// The places of the arguments that the stages after this one want.
  std::vector<uint64_t> wanted_after(size_t stage) const;

  /// Checks a call whose last stage's result is to be a `result`.
  void check_call(const std::vector<PipelineArgument>& arguments, const std::string& result) const;
  /// Checks a call that ends in a loss, and returns how many of the last arguments are the loss's.
  size_t check_call(const std::vector<PipelineArgument>& arguments, const LossFunction& loss) const;

 private:
  struct Stage {
    const StageSignature* signature;
    std::vector<uint64_t> side_inputs;
  };

  void check_inputs(c10::ArrayRef<PipelineArgument> inputs) const;

  std::vector<Stage> stages_;
};

}  // namespace tensorcall::detail
