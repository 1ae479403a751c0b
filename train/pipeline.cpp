#include <algorithm>
#include <map>
#include <numeric>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/train/modules/settle.h>
#include <tensorcall/train/modules/tied_weights.h>
#include <tensorcall/train/pipeline.h>
#include <tensorcall/train/pipeline/training_step.h>
#include <tensorcall/train/pipeline/wiring.h>

namespace tensorcall {
namespace {

using detail::Bundle;
using detail::CutBatch;
using detail::MicroBatch;
using detail::ModuleRef;
using detail::ModuleTensors;
using detail::PipelineStage;

/// The stages' parameters, under each name that a state dict may have for them.
std::map<std::string, RRef<at::Tensor>> parameters_by_name(const std::vector<ModuleRef>& modules) {
  std::map<std::string, RRef<at::Tensor>> plain;
  std::map<std::string, RRef<at::Tensor>> numbered;
  for (size_t stage = 0; stage < modules.size(); ++stage) {
    for (const auto& [name, weight] :
         module_tensors({modules[stage]}, ModuleTensors::ParametersAndCopies, true)) {
      plain.emplace(name, weight);
      numbered.emplace(c10::str(stage, '.', name), weight);
    }
  }
  if (plain.size() < numbered.size()) {
    return numbered;
  }
  plain.merge(numbered);  // A state dict is also numbered if only buffers share a name.
  return plain;
}

RRef<detail::Tie> tie_by_name(const std::map<std::string, RRef<at::Tensor>>& weights,
                              const std::string& source, const std::string& copy) try {
  for (const std::string& name : {source, copy}) {
    if (!weights.contains(name)) {
      throw UsageError("the pipeline's state_dict() has no parameter \"" + printable(name) + '"');
    }
  }
  return detail::tie_weights(weights.at(source), weights.at(copy));
} catch (const UsageError& error) {
  throw UsageError("cannot tie \"" + printable(source) + "\" and \"" + printable(copy) +
                   "\": " + error.what());
}

}  // namespace

struct Pipeline::State {
  /// Gives the first stage its input, and drops the arguments that no stage wants beside that.
  std::vector<MicroBatch> start(CutBatch& cut) const {
    std::vector<uint64_t> wanted = wiring.wanted_after(0);
    wanted.insert(wanted.end(), wiring.side_inputs(0).begin(), wiring.side_inputs(0).end());
    for (MicroBatch& piece : cut.pieces) {
      piece.value = piece.side_inputs.at(0);
      keep_side_inputs(piece, wanted);
    }
    return std::move(cut.pieces);
  }

  CutBatch cut_for_loss(Arguments arguments, const detail::LossFunction& loss) const {
    const size_t targets = wiring.check_call(arguments, loss);
    const detail::LossCall call{loss.info.name, loss.info.id, loss.info.signature_hash};
    return cut_batch(std::move(arguments), micro_batches, call, targets);
  }

  /// What each piece's loss is multiplied by.
  std::vector<double> loss_weights(const CutBatch& cut) const {
    const auto all_rows = std::accumulate(cut.rows.begin(), cut.rows.end(), 0.0);
    std::vector<double> weights(cut.rows.size(), 1);
    if (options.loss_reduction == LossReduction::Mean) {
      if (all_rows == 0) {
        throw UsageError("a batch with no rows has no mean loss");
      }
      std::ranges::transform(cut.rows, weights.begin(),
                             [&](int64_t rows) { return static_cast<double>(rows) / all_rows; });
    }
    return weights;
  }

  /// Sends all pieces forward, and fetches what the last stage makes of each.
  std::vector<Bundle> results_of(std::vector<MicroBatch> pieces) const {
    const auto fetch = [](const Future<PipelineStage::Ending>& done) {
      const PipelineStage::Ending ending = done.get();
      if (const auto* fault = std::get_if<detail::StageFault>(&ending)) {
        fault->rethrow();
      }
      return std::get<RRef<Bundle>>(ending).to_here_async();
    };
    std::vector<Future<Bundle>> results;
    results.reserve(pieces.size());
    for (MicroBatch& piece : pieces) {
      results.push_back(
          stages.front().rpc_async<&PipelineStage::run>(std::move(piece)).then(fetch));
    }
    return detail::settle_all(results);
  }

  int64_t micro_batches;
  PipelineOptions options;
  std::vector<ModuleRef> modules = {};
  detail::Wiring wiring = {};
  std::vector<RRef<PipelineStage>> stages = {};
  std::vector<RRef<detail::Tie>> ties = {};
};

Pipeline::Pipeline(std::vector<Stage> stages, int64_t micro_batches,
                   const PipelineOptions& options) {
  if (stages.empty()) {
    throw UsageError("a Pipeline needs at least one stage");
  }
  if (micro_batches < 1) {
    throw UsageError("a Pipeline needs at least one micro-batch, not " +
                     std::to_string(micro_batches));
  }
  State made{micro_batches, options};
  for (Stage& stage : stages) {
    made.wiring.add_stage(*stage.signature_, std::move(stage.side_inputs_));
    made.modules.push_back(stage.module_);
  }
  made.stages.resize(stages.size());
  RRef<PipelineStage> next;
  for (size_t i = stages.size(); i-- > 0;) {
    next = made.stages[i] =
        PipelineStage::make({link_to(made.modules[i]).weights, made.wiring.side_inputs(i),
                             made.wiring.wanted_after(i), next});
  }
  if (!options.tied.empty()) {
    const auto weights = parameters_by_name(made.modules);
    for (const auto& [source, copy] : options.tied) {
      made.ties.push_back(tie_by_name(weights, source, copy));
    }
  }
  state_ = std::make_shared<const State>(std::move(made));
}

const Pipeline::State& Pipeline::state() const {
  if (!state_) {
    detail::throw_empty_handle("Pipeline");
  }
  return *state_;
}

detail::Value Pipeline::run_forward(Arguments arguments, const std::string& result,
                                    detail::Decoder decode) const {
  const State& self = state();
  self.wiring.check_call(arguments, result);
  CutBatch cut = cut_batch(std::move(arguments), self.micro_batches);
  Reader in = detail::open_bundle(join_results(self.results_of(self.start(cut))));
  return decode(in);
}

at::Tensor Pipeline::run_loss(Arguments arguments, const detail::LossFunction& loss) const {
  const State& self = state();
  CutBatch cut = self.cut_for_loss(std::move(arguments), loss);
  const std::vector<double> weights = self.loss_weights(cut);
  const std::vector<Bundle> losses = self.results_of(self.start(cut));
  at::Tensor total;
  for (size_t i = 0; i < losses.size(); ++i) {
    const at::Tensor& piece = losses[i].tensors.at(0);
    // A sum of many halves would lose most of its digits.
    const at::ScalarType dtype = c10::promoteTypes(piece.scalar_type(), at::kFloat);
    const at::Tensor share = piece.reshape({}).to(dtype).mul(weights[i]);
    total = total.defined() ? total.add(share) : share;
  }
  return total;
}

double Pipeline::run_step(Arguments arguments, const detail::LossFunction& loss) const {
  if (!autograd::current_context() || !c10::GradMode::is_enabled()) {
    throw UsageError("forward_backward needs an open autograd::Context, and gradients on");
  }
  const State& self = state();
  CutBatch cut = self.cut_for_loss(std::move(arguments), loss);
  const std::vector<double> weights = self.loss_weights(cut);
  return run_training_step(self.stages, self.start(cut), weights, self.options.recompute);
}

std::vector<RRef<at::Tensor>> Pipeline::parameters() const {
  return detail::without_names(named_parameters());
}

NamedTensorRefs Pipeline::named_parameters() const {
  return module_tensors(state().modules, ModuleTensors::Parameters, true);
}

std::vector<RRef<at::Tensor>> Pipeline::buffers() const {
  return detail::without_names(module_tensors(state().modules, ModuleTensors::Buffers, true));
}

StateDict Pipeline::state_dict() const {
  return detail::state_dict_of(state().modules);
}

LoadReport Pipeline::load_state_dict(const StateDict& state, const LoadOptions& options) const {
  return detail::load_state_dict_into(this->state().modules, state, options);
}

LoadReport Pipeline::load_safetensors(const std::filesystem::path& path,
                                      const LoadOptions& options) const {
  return detail::load_safetensors_into(state().modules, path, options);
}

void Pipeline::train(bool on) const {
  for (const ModuleRef& module : state().modules) {
    detail::module_mode(module, on);
  }
}

}  // namespace tensorcall
