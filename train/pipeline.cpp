#include <algorithm>
#include <iterator>
#include <ranges>
#include <variant>

#include <ATen/ops/cat.h>

#include <tensorcall/rref/references.h>
#include <tensorcall/train/modules/settle.h>
#include <tensorcall/train/pipeline.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall {
namespace detail {

/// A tensor between two stages. It follows the device map if that has its device, and otherwise
/// goes by way of the CPU.
struct Activation {
  at::Tensor tensor;
};

}  // namespace detail

template <>
struct Codec<detail::Activation> {
  static constexpr std::string_view name = "activation";
  static void encode(Writer& out, const detail::Activation& activation) {
    out.send_unmapped_to_cpu();
    out.write(activation.tensor);
  }
  static detail::Activation decode(Reader& in) { return {in.read<at::Tensor>()}; }
};

namespace detail {

/// A module's place in one pipeline, on the module's host.
class PipelineStage {
 public:
  /// Travels back as a value, because an error would take the name of each stage that it passed.
  struct Fault {
    std::string worker;
    Failure failure;
  };
  /// The last stage keeps its output, which the driver then fetches from it alone.
  using Ending = std::variant<RRef<Activation>, Fault>;

  PipelineStage(StageForward forward, RRef<PipelineStage> next)
      : forward_(std::move(forward)), next_(std::move(next)) {}

  /// The next stage is called within this one's turn, which keeps the micro-batches in order.
  Future<Ending> run(Activation input) {
    Activation output{forward_(std::move(input.tensor))};
    if (next_.valid()) {
      return next_.rpc_async<&PipelineStage::run>(std::move(output)).then(&ending_of);
    }
    const Promise<Ending> kept;
    kept.set_value(RRef<Activation>(
        make_local_ref(*scope_agent(), make_value<Activation>(std::move(output)))));
    return kept.get_future();
  }

 private:
  static Ending ending_of(const Future<Ending>& rest) {
    try {
      return rest.get();
    } catch (const Error& error) {
      return Fault{error.worker(), Failure::raised(std::current_exception())};
    }
  }

  StageForward forward_;
  RRef<PipelineStage> next_;
};

at::Tensor unshared(at::Tensor output) {
  return !output.defined() || is_exclusive(output) ? std::move(output) : output.clone();
}

void add_pipeline_functions(Registry& registry) {
  registry.add<&PipelineStage::run>();
}

void add_stage_maker(Registry& registry, const ModuleType& type,
                     StageForward (*read_module)(Reader&)) {
  registry.insert(type.stage, Handler::Kind::Function, nullptr, [read_module](void*, Reader& in) {
    StageForward forward = read_module(in);
    auto next = in.read<RRef<PipelineStage>>();
    in.finish();
    return Outcome{make_value<PipelineStage>(std::move(forward), std::move(next))};
  });
}

}  // namespace detail

using detail::Activation;
using detail::PipelineStage;

Pipeline::Pipeline(std::vector<Stage> stages, int64_t micro_batches)
    : micro_batches_(micro_batches) {
  std::ranges::transform(stages, std::back_inserter(stages_), &Stage::module_);
  if (stages_.empty()) {
    throw UsageError("a Pipeline needs at least one stage");
  }
  if (micro_batches < 1) {
    throw UsageError("a Pipeline needs at least one micro-batch, not " +
                     std::to_string(micro_batches));
  }
  for (const detail::ModuleRef& stage : stages_ | std::views::reverse) {
    const detail::RefHandlePtr& module = stage.target.handle;
    const WorkerInfo& host = detail::owner_of(module);
    detail::Creation creation(module->agent(), host, stage.type->stage);
    detail::write_ref(creation.arguments(), module);
    creation.arguments().write(first_);
    first_ = RRef<PipelineStage>(std::move(creation).send());
  }
}

at::Tensor Pipeline::forward(const at::Tensor& batch) const {
  if (!batch.defined() || batch.dim() == 0) {
    throw UsageError("a Pipeline's input needs a first dimension to cut into micro-batches");
  }
  std::vector<Future<Activation>> outputs;
  const auto fetch = [](const Future<PipelineStage::Ending>& done) {
    const PipelineStage::Ending ending = done.get();
    if (const auto* fault = std::get_if<PipelineStage::Fault>(&ending)) {
      std::rethrow_exception(fault->failure.to_exception("a pipeline stage", fault->worker));
    }
    return std::get<RRef<Activation>>(ending).to_here_async();
  };
  const int64_t pieces = std::clamp<int64_t>(batch.size(0), 1, micro_batches_);
  for (const at::Tensor& piece : batch.tensor_split(pieces)) {
    outputs.push_back(first_.rpc_async<&PipelineStage::run>(Activation{piece}).then(fetch));
  }
  std::vector<at::Tensor> rows;
  std::ranges::transform(detail::settle_all(outputs), std::back_inserter(rows),
                         &Activation::tensor);
  return at::cat(rows);
}

std::vector<RRef<at::Tensor>> Pipeline::parameters() const {
  return detail::without_names(module_tensors(stages_, detail::ModuleTensors::Parameters, true));
}

std::vector<RRef<at::Tensor>> Pipeline::buffers() const {
  return detail::without_names(module_tensors(stages_, detail::ModuleTensors::Buffers, true));
}

StateDict Pipeline::state_dict() const {
  return detail::state_dict_of(stages_);
}

LoadReport Pipeline::load_state_dict(const StateDict& state, const LoadOptions& options) const {
  return detail::load_state_dict_into(stages_, state, options);
}

LoadReport Pipeline::load_safetensors(const std::filesystem::path& path,
                                      const LoadOptions& options) const {
  return detail::load_safetensors_into(stages_, path, options);
}

void Pipeline::train(bool on) const {
  for (const detail::ModuleRef& stage : stages_) {
    detail::module_mode(stage, on);
  }
}

}  // namespace tensorcall
