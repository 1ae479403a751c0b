#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include <tensorcall/train/remote_module.h>

namespace tensorcall {
namespace detail {

class PipelineStage;
void add_pipeline_functions(Registry& registry);

}  // namespace detail

/// Remote modules run one after another. A batch is cut into micro-batches, so that all stages work
/// at once, and each stage hands its output straight to the next. Any thread may use it.
class Pipeline {
 public:
  /// A RemoteModule whose `forward` takes a tensor and returns one.
  class Stage {
   public:
    template <class M>
    Stage(const RemoteModule<M>& module)  // NOLINT(google-explicit-constructor)
        : module_{module.rref().target(),
                  &detail::module_type<typename RemoteModule<M>::Module>()} {
      static_assert(detail::TensorToTensor<typename RemoteModule<M>::Module>,
                    "tensorcall: a pipeline stage's forward takes a tensor and returns one");
    }

   private:
    friend class Pipeline;

    detail::ModuleRef module_;
  };

  Pipeline(std::vector<Stage> stages, int64_t micro_batches);

  /// Cuts `batch` along its first dimension, into fewer pieces if it has too few rows, and joins
  /// the last stage's outputs along theirs. Every stage sees the pieces in order. In an autograd
  /// context, gradients flow back the same way. An error names the worker whose stage failed.
  at::Tensor forward(const at::Tensor& batch) const;
  at::Tensor operator()(const at::Tensor& batch) const { return forward(batch); }

  /// Those of all stages, from the first to the last.
  std::vector<RRef<at::Tensor>> parameters() const;
  std::vector<RRef<at::Tensor>> buffers() const;

  // As a RemoteModule's, over all stages. If two stages have a name in common, then every name
  // starts with its stage's number, as in "1.weight". Each host reads its own part of a file.

  StateDict state_dict() const;
  LoadReport load_state_dict(const StateDict& state, const LoadOptions& options = {}) const;
  LoadReport load_safetensors(const std::filesystem::path& path,
                              const LoadOptions& options = {}) const;

  void train(bool on = true) const;
  void eval() const { train(false); }

 private:
  std::vector<detail::ModuleRef> stages_;
  int64_t micro_batches_;
  RRef<detail::PipelineStage> first_;
};

}  // namespace tensorcall
