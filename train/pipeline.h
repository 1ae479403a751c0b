#pragma once

#include <cstdint>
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
        : module_(module.rref().target()),
          type_(&detail::module_type<typename RemoteModule<M>::Module>()) {
      static_assert(detail::TensorToTensor<typename RemoteModule<M>::Module>,
                    "tensorcall: a pipeline stage's forward takes a tensor and returns one");
    }

   private:
    friend class Pipeline;

    detail::RefTarget module_;
    const detail::ModuleType* type_;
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

  void train(bool on = true) const;
  void eval() const { train(false); }

 private:
  std::vector<RRef<at::Tensor>> tensors(detail::ModuleTensors which) const;

  std::vector<Stage> stages_;
  int64_t micro_batches_;
  RRef<detail::PipelineStage> first_;
};

}  // namespace tensorcall
