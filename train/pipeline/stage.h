#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include <tensorcall/train/modules/module_weights.h>
#include <tensorcall/train/pipeline/micro_batch.h>

namespace tensorcall::detail {

/// The failure of a later stage. It travels back as a value, because an error would take the name
/// of each stage that it passed.
struct StageFault {
  std::string worker;
  Failure failure;

  [[noreturn]] void rethrow() const;
};

/// Returns the answer of the next stage, with the error of that call as a fault.
template <class Answer>
Answer answer_or_fault(const Future<Answer>& call) {
  try {
    return call.get();
  } catch (const Error& error) {
    return StageFault{error.worker(), Failure::raised(std::current_exception())};
  }
}

/// Empties the side inputs whose places are not listed.
void keep_side_inputs(MicroBatch& batch, const std::vector<uint64_t>& places);

/// A module's place in one pipeline, on the module's host. It never changes, so any thread may use
/// it.
class PipelineStage {
 public:
  struct Place {
    RRef<ModuleWeights> module;
    /// The places of the arguments that the module takes, and of those that later stages take.
    std::vector<uint64_t> side_inputs;
    std::vector<uint64_t> passed_on;
    /// This is empty on the last stage.
    RRef<PipelineStage> next;
  };

  /// The last stage keeps its result, which the driver then fetches from it alone.
  using Ending = std::variant<RRef<Bundle>, StageFault>;

  /// Stages may call the modules and the functions that `registry` has now.
  static void add_to(Registry& registry);
  /// Makes a stage on the host of its module.
  static RRef<PipelineStage> make(const Place& place);

  PipelineStage(Place place, std::shared_ptr<const Registry> functions)
      : place_(std::move(place)), functions_(std::move(functions)) {}

  /// Takes a micro-batch through this stage and all later ones. The next stage is called within
  /// this one's turn, which keeps the micro-batches in order.
  Future<Ending> run(MicroBatch input) const;

  /// Calls `use` in the module's turn.
  void with_module(c10::function_ref<void(torch::nn::Module&)> use) const;
  /// Returns the next stage's input. On the last stage its value is the result, or else the loss.
  MicroBatch forward(MicroBatch batch) const;

 private:
  const Place place_;
  const std::shared_ptr<const Registry> functions_;
};

}  // namespace tensorcall::detail
