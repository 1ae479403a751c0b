#include <algorithm>
#include <list>

#include <ATen/ScalarOps.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>

#include <tensorcall/train/ddp/bucket.h>
#include <tensorcall/wire/exclusive.h>

namespace tensorcall::detail {
namespace {

/// The first bucket is small, so that the network has work early in the pass.
constexpr size_t kFirstBucketBytes = size_t{1} << 20U;

}  // namespace

void Bucket::add(size_t index, const at::Tensor& parameter) {
  members_.push_back({index, parameter, gradients_size_});
  gradients_size_ += parameter.numel();
}

void Bucket::renew() {
  if (!flat_.defined() || !is_exclusive(flat_.storage())) {
    flat_ = at::empty({gradients_size_ + trailer_size_}, options_);
  }
}

void Bucket::store(size_t member, const at::Tensor& gradient, double scale) {
  at::Tensor place = this->gradient(member);
  if (!gradient.defined()) {
    place.zero_();
  } else if (gradient.is_sparse()) {
    place.zero_().add_(gradient, scale);
  } else {
    // The overload that takes a number would go through a temporary.
    at::mul_out(place, gradient, at::native::wrapped_scalar_tensor(scale));
  }
}

at::Tensor Bucket::gradient(size_t member) const {
  const at::Tensor& parameter = members_[member].parameter;
  // No view as autograd knows them, since zero_grad() could not detach that.
  at::Tensor part = flat_.variable_data();
  c10::TensorImpl& layout = *part.unsafeGetTensorImpl();
  layout.set_allow_tensor_metadata_change(true);
  layout.set_storage_offset(members_[member].offset);
  if (parameter.is_non_overlapping_and_dense()) {
    layout.set_sizes_and_strides(parameter.sizes(), parameter.strides());
  } else {
    layout.set_sizes_contiguous(parameter.sizes());
  }
  return part;
}

std::vector<Bucket> plan_buckets(const std::vector<at::Tensor>& parameters,
                                 const std::vector<size_t>& order, size_t bucket_bytes,
                                 int64_t trailer_size, c10::Device device) {
  std::vector<Bucket> plan;
  // One for each dtype, in the order of their latest members.
  std::list<Bucket> open;
  for (const size_t index : order) {
    const at::Tensor& parameter = parameters[index];
    const auto found = std::ranges::find(open, parameter.scalar_type(), &Bucket::dtype);
    if (found == open.end()) {
      open.emplace_back(parameter.options());
    } else {
      open.splice(open.end(), open, found);
    }
    open.back().add(index, parameter);
    if (open.back().bytes() >=
        (plan.empty() ? std::min(bucket_bytes, kFirstBucketBytes) : bucket_bytes)) {
      plan.push_back(std::move(open.back()));
      open.pop_back();
    }
  }
  std::ranges::move(open, std::back_inserter(plan));
  if (plan.empty() || (plan.back().dtype() != at::kFloat && plan.back().dtype() != at::kDouble)) {
    plan.emplace_back(at::TensorOptions(device).dtype(at::kFloat));
  }
  plan.back().add_trailer(trailer_size);
  return plan;
}

}  // namespace tensorcall::detail
