#pragma once

#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

#include <tensorcall/train/ddp/data_parallel_options.h>
#include <tensorcall/train/ddp/replica_group.h>

namespace torch::nn {
class Module;
}

namespace tensorcall::detail {

/// The tensors of a module that replicas keep equal, and the forms that they had when it was
/// wrapped. A tensor that is registered twice is listed once.
class ReplicaState {
 public:
  ReplicaState(std::shared_ptr<const torch::nn::Module> module, const DataParallelOptions& options);

  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  const std::vector<at::Tensor>& buffers() const { return buffers_; }
  c10::Device device() const { return device_; }

  /// A collective. Throws a UsageError on all ranks unless all have the same usable model.
  void check_replicas_agree(ReplicaGroup& group) const;
  /// Which tensor has another shape, dtype or device than it had. It is empty if none has.
  std::string conversion() const;
  /// The same, or else which tensor the module has gained.
  std::string change() const;
  /// A collective, for when the `change` of some rank is not empty. Throws it on all ranks.
  [[noreturn]] static void refuse_change(ReplicaGroup& group, const std::string& own_change);
  /// A collective. Throws a UsageError on all ranks if their parameters differ by more than the
  /// rounding of this many steps explains.
  void check_no_drift(ReplicaGroup& group, uint64_t steps) const;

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

  std::shared_ptr<const torch::nn::Module> module_;
  DataParallelOptions options_;
  std::unordered_set<const c10::TensorImpl*> known_;
  std::vector<Entry> entries_;
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> buffers_;
  c10::Device device_ = at::kCPU;
};

}  // namespace tensorcall::detail
