#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

namespace tensorcall::detail {

/// Gradients of one dtype that are summed as one flat tensor. Each lies in it as its parameter lies
/// in memory, so a part of the sum serves as the gradient with no copy.
class Bucket {
 public:
  struct Member {
    /// The parameter's place in the model.
    size_t index = 0;
    at::Tensor parameter;
    int64_t offset = 0;
  };

  explicit Bucket(const at::TensorOptions& options) : options_(options) {}

  // Both come before any use.
  void add(size_t index, const at::Tensor& parameter);
  /// Makes room for `count` numbers after the gradients.
  void add_trailer(int64_t count) { trailer_size_ = count; }

  const std::vector<Member>& members() const { return members_; }
  at::ScalarType dtype() const { return options_.dtype().toScalarType(); }
  size_t bytes() const { return gradients_size_ * options_.dtype().itemsize(); }

  /// Comes before each filling. If anyone still holds a part of the last sum, as `grad()` or an
  /// optimizer may, it stays theirs and the bucket takes new memory.
  void renew();
  /// Writes `gradient * scale`. The gradient may be sparse, or undefined for zero.
  void store(size_t member, const at::Tensor& gradient, double scale);

  const at::Tensor& flat() const { return flat_; }
  at::Tensor gradient(size_t member) const;
  at::Tensor trailer() const { return flat_.narrow(0, gradients_size_, trailer_size_); }

 private:
  at::TensorOptions options_;
  std::vector<Member> members_;
  int64_t gradients_size_ = 0;
  int64_t trailer_size_ = 0;
  at::Tensor flat_;
};

/// Shares out the parameters at the places in `order`, which is that of their gradients' arrival.
/// The buckets come in the order that they fill. The last one holds floats or doubles, and has the
/// trailer.
std::vector<Bucket> plan_buckets(const std::vector<at::Tensor>& parameters,
                                 const std::vector<size_t>& order, size_t bucket_bytes,
                                 int64_t trailer_size, c10::Device device);

}  // namespace tensorcall::detail
