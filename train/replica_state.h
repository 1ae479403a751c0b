#pragma once

#include <string>
#include <vector>

#include <tensorcall/train/data_parallel_options.h>
#include <tensorcall/train/replica_group.h>

namespace torch::nn {
class Module;
}

namespace tensorcall::detail {

/// The tensors of a module that replicas keep equal, and the forms that they had when it was
/// wrapped. A tensor that is registered twice is listed once.
class ReplicaState {
 public:
  ReplicaState(const torch::nn::Module& module, const DataParallelOptions& options);

  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  const std::vector<at::Tensor>& buffers() const { return buffers_; }
  c10::Device device() const { return device_; }

  /// A collective. Throws a UsageError on all ranks unless all have the same usable model.
  void check_replicas_agree(ReplicaGroup& group) const;
  /// Throws a UsageError if a tensor has another shape, dtype or device than it had.
  void check_unchanged() const;

 private:
  struct Entry {
    std::string title;
    at::Tensor tensor;
    std::vector<int64_t> shape;
    at::ScalarType dtype;
    /// Of a parameter, since they decide where a gradient's numbers lie in a bucket.
    std::vector<int64_t> strides;
  };

  void add(std::string title, const at::Tensor& tensor, std::vector<at::Tensor>& list);
  /// Why this module cannot be replicated, if it cannot.
  std::string fault() const;
  /// A line for the options, and one for each tensor.
  std::string describe() const;

  DataParallelOptions options_;
  std::vector<Entry> entries_;
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> buffers_;
  c10::Device device_ = at::kCPU;
};

}  // namespace tensorcall::detail
