#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/train/pipeline/stage_types.h>
#include <tensorcall/train/remote_module.h>

namespace tensorcall {

/// How the losses of the micro-batches make that of the batch.
enum class LossReduction : uint8_t {
  /// Each is a mean over its rows, and counts by its share of the batch's rows.
  Mean,
  /// They are added. This suits a loss that divides by a count of its own, such as that of the
  /// whole
  /// batch's unpadded tokens.
  Sum
};

struct PipelineOptions {
  /// In `forward_backward`, a stage keeps only its inputs, and runs its forward pass again before
  /// the backward pass. That run has the same random numbers, and changes no buffer.
  bool recompute = false;
  LossReduction loss_reduction = LossReduction::Mean;
  /// Pairs of parameters that are one weight, named as in `state_dict()`. The second of a pair is a
  /// copy of the first, for as long as the pipeline lives. `parameters()` leaves it out, and an
  /// optimizer's step adds its gradient to the first's and sends it the new value.
  std::vector<std::pair<std::string, std::string>> tied = {};
};

/// Marks an argument of a pipeline that every micro-batch gets uncut, such as a causal mask.
template <class T>
detail::Whole<T> whole(const T& value) {
  return {value};
}

/// Remote modules run one after another. A batch is cut into micro-batches, so that all stages work
/// at once, and each stage hands its result straight to the next. Any thread may use it.
///
/// Argument 0 of a call is the batch, and goes to the first stage. The others are side inputs. The
/// tensors in all of them are cut along their first dimensions, into fewer pieces if there are too
/// few rows. An error names the worker whose stage failed.
class Pipeline {
 public:
  /// A RemoteModule whose `forward` first takes the result of the stage before it, or the elements
  /// of that result if it is a tuple. Its further parameters are side inputs.
  class Stage {
   public:
    /// Its side inputs are arguments 1, 2 and so on.
    template <class M>
    Stage(const RemoteModule<M>& module)  // NOLINT(google-explicit-constructor)
        : module_{module.rref().target(), &detail::module_type<typename RemoteModule<M>::Module>()},
          signature_(
              &detail::stage_signature<detail::ForwardOf<typename RemoteModule<M>::Module>>()) {}

    /// Its side inputs are the arguments at these places.
    template <class M>
    Stage(const RemoteModule<M>& module, std::vector<uint64_t> side_inputs) : Stage(module) {
      side_inputs_ = std::move(side_inputs);
    }

   private:
    friend class Pipeline;

    detail::ModuleRef module_;
    const detail::StageSignature* signature_;
    std::optional<std::vector<uint64_t>> side_inputs_;
  };

  /// Throws a UsageError if a stage cannot take what the one before it returns.
  Pipeline(std::vector<Stage> stages, int64_t micro_batches, const PipelineOptions& options = {});

  /// Returns the last stage's results, with their tensors joined along their first dimensions.
  /// Every stage sees the pieces in order. In an autograd context, gradients flow back the same
  /// way.
  template <class Result = at::Tensor, class Batch = at::Tensor, class... SideInputs>
  Result forward(const Batch& batch, const SideInputs&... side_inputs) const {
    const detail::Value result =
        run_forward(detail::pipeline_arguments(batch, side_inputs...),
                    detail::cached_wire_name<Result>(), &detail::decode_value<Result>);
    return std::move(result.as<Result>());
  }
  template <class Batch = at::Tensor, class... SideInputs>
  at::Tensor operator()(const Batch& batch, const SideInputs&... side_inputs) const {
    return forward(batch, side_inputs...);
  }

  /// Returns the batch's loss, which the last stage computes by calling the registered function
  /// `Loss(result, targets...)`. The targets are the last arguments, and are cut like the others.
  template <auto Loss, class Batch, class... Others>
  at::Tensor loss(const Batch& batch, const Others&... others) const {
    return run_loss(detail::pipeline_arguments(batch, others...), detail::loss_function<Loss>());
  }

  /// Returns that loss, and adds its gradients to this thread's autograd context. The stages
  /// alternate forward and backward passes (1F1B), so none holds the activations of more
  /// micro-batches than there are stages.
  template <auto Loss, class Batch, class... Others>
  double forward_backward(const Batch& batch, const Others&... others) const {
    return run_step(detail::pipeline_arguments(batch, others...), detail::loss_function<Loss>());
  }

  /// Those of all stages, from the first to the last.
  std::vector<RRef<at::Tensor>> parameters() const;
  std::vector<RRef<at::Tensor>> buffers() const;
  /// The same parameters, each under its name in its own module.
  NamedTensorRefs named_parameters() const;

  // As a RemoteModule's, over all stages. If two stages have a name in common, then every name
  // starts with its stage's number, as in "1.weight". Each host reads its own part of a file.

  StateDict state_dict() const;
  LoadReport load_state_dict(const StateDict& state, const LoadOptions& options = {}) const;
  LoadReport load_safetensors(const std::filesystem::path& path,
                              const LoadOptions& options = {}) const;

  void train(bool on = true) const;
  void eval() const { train(false); }

 private:
  struct State;
  using Arguments = std::vector<detail::PipelineArgument>;

  detail::Value run_forward(Arguments arguments, const std::string& result,
                            detail::Decoder decode) const;
  at::Tensor run_loss(Arguments arguments, const detail::LossFunction& loss) const;
  double run_step(Arguments arguments, const detail::LossFunction& loss) const;
  const State& state() const;

  std::shared_ptr<const State> state_;
};

}  // namespace tensorcall
