#pragma once

#include <exception>
#include <memory>
#include <string>
#include <vector>

#include <c10/util/FunctionRef.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tensorcall/train/ddp/host_sum.h>

namespace tensorcall::detail {

/// The collectives that replicas need, made of the three that every c10d backend has: `allreduce`,
/// `broadcast` and `allgather`. Their failures become the library's errors. After the first, the
/// group is abandoned, and every call throws that error again.
///
/// One thread at a time may use it, with gradients off.
class ReplicaGroup {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  /// All ranks make theirs together. Messages of its own making are put on `device`.
  ReplicaGroup(c10::intrusive_ptr<c10d::Backend> backend, c10::Device device);

  int rank() const { return backend_->getRank(); }
  int size() const { return backend_->getSize(); }
  c10::Device device() const { return device_; }
  const c10d::Backend& backend() const { return *backend_; }

  /// Starts to sum `tensor` over the ranks, in place.
  WorkPtr start_sum(const at::Tensor& tensor);
  void wait(const WorkPtr& work);
  /// Does both, for a contiguous tensor. All ranks must choose alike between this and `start_sum`.
  void sum(const at::Tensor& tensor);

  /// Whether a graph that has saved a tensor notices that the tensor has been overwritten.
  enum class Write : uint8_t { Seen, Unseen };

  /// Overwrites dense tensors of any dtypes and strides with those of `root`.
  void broadcast(const std::vector<at::Tensor>& tensors, int root, Write write = Write::Seen);
  /// Every rank's tensor, by rank. All have one shape.
  std::vector<at::Tensor> gather(const at::Tensor& tensor);
  std::vector<int64_t> gather_number(int64_t number);
  /// Every rank's tensor, by rank. Their first dimensions may differ.
  std::vector<at::Tensor> gather_rows(const at::Tensor& rows);
  std::vector<std::string> gather_text(const std::string& text);
  /// The sum of sparse gradients of `parameter`. Some ranks, but not all, may give an undefined
  /// one.
  at::Tensor sum_sparse(const at::Tensor& gradient, const at::Tensor& parameter);

 private:
  /// Makes `host_sum_` if all ranks can share memory.
  void share_memory();
  std::vector<at::Tensor> gather_rows(const at::Tensor& rows, const std::vector<int64_t>& counts);
  void broadcast_together(at::TensorList tensors, int root, Write write);
  void attempt(c10::function_ref<void()> operation);
  std::exception_ptr abandon(const std::string& cause);

  c10::intrusive_ptr<c10d::Backend> backend_;
  c10::Device device_;
  std::exception_ptr failure_;
  std::unique_ptr<HostSum> host_sum_;
};

}  // namespace tensorcall::detail
