#include <sstream>
#include <string_view>
#include <unordered_set>

#include <torch/nn/module.h>

#include <tensorcall/train/replica_state.h>
#include <tensorcall/wire/error.h>

namespace tensorcall::detail {
namespace {

constexpr std::string_view kFaultMark = "!";

/// Empty for a tensor whose gradient is laid out in the ordinary way.
std::vector<int64_t> unusual_strides(const at::Tensor& tensor) {
  const bool is_unusual = tensor.layout() == at::kStrided && !tensor.is_contiguous() &&
                          tensor.is_non_overlapping_and_dense();
  return is_unusual ? tensor.strides().vec() : std::vector<int64_t>();
}

std::string form_of(at::ScalarType dtype, at::IntArrayRef shape, at::IntArrayRef strides) {
  return c10::str(dtype, shape, strides.empty() ? "" : c10::str(" with strides ", strides));
}

std::string next_line(std::istream& lines) {
  std::string line;
  return std::getline(lines, line) ? line : "nothing more";
}

}  // namespace

ReplicaState::ReplicaState(const torch::nn::Module& module, const DataParallelOptions& options)
    : options_(options) {
  std::unordered_set<const c10::TensorImpl*> seen;
  const auto is_new = [&](const at::Tensor& tensor) {
    return tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second;
  };
  for (const auto& item : module.named_parameters()) {
    if (is_new(item.value())) {
      add("parameter '" + printable(item.key()) + "'", item.value(), parameters_);
    }
  }
  for (const auto& item : module.named_buffers()) {
    if (options.broadcast_buffers && is_new(item.value())) {
      add("buffer '" + printable(item.key()) + "'", item.value(), buffers_);
    }
  }
  if (!entries_.empty()) {
    device_ = entries_.front().tensor.device();
  }
}

void ReplicaState::add(std::string title, const at::Tensor& tensor, std::vector<at::Tensor>& list) {
  list.push_back(tensor);
  entries_.push_back({std::move(title), tensor, tensor.sizes().vec(), tensor.scalar_type(),
                      &list == &parameters_ ? unusual_strides(tensor) : std::vector<int64_t>()});
}

std::string ReplicaState::fault() const {
  if (parameters_.empty()) {
    return "it has no parameters";
  }
  for (size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    if (entry.tensor.layout() != at::kStrided || entry.tensor.is_quantized()) {
      return entry.title + " is not a plain dense tensor; only gradients may be sparse";
    }
    if (entry.tensor.device() != device_) {
      return c10::str(entry.title, " is on ", entry.tensor.device(), " and ", entries_[0].title,
                      " is on ", device_, ", but a replica must be on one device");
    }
    if (i < parameters_.size() && !entry.tensor.is_leaf()) {
      return entry.title + " is not a leaf of the graph, so it would never have a gradient";
    }
  }
  return {};
}

std::string ReplicaState::describe() const {
  std::ostringstream text;
  text << std::boolalpha << "bucket_bytes = " << options_.bucket_bytes
       << "\nbroadcast_buffers = " << options_.broadcast_buffers
       << "\naverage_over_training_ranks = " << options_.average_over_training_ranks;
  for (const Entry& entry : entries_) {
    text << '\n' << entry.title << " as " << form_of(entry.dtype, entry.shape, entry.strides);
  }
  return text.str();
}

void ReplicaState::check_replicas_agree(ReplicaGroup& group) const {
  // A rank with a fault takes part too, or the others would wait for it.
  const std::string own_fault = fault();
  const std::vector<std::string> all =
      group.gather_text(own_fault.empty() ? describe() : std::string(kFaultMark) + own_fault);
  for (size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].starts_with(kFaultMark)) {
      throw UsageError(c10::str("DistributedDataParallel cannot replicate the model of rank ", rank,
                                ": ", printable(all[rank].substr(kFaultMark.size()))));
    }
    std::istringstream first(all[0]);
    std::istringstream other(all[rank]);
    while (first || other) {
      const std::string wanted = next_line(first);
      if (const std::string found = next_line(other); found != wanted) {
        throw UsageError(c10::str("the replicas of DistributedDataParallel differ: rank ", rank,
                                  " has ", printable(found), " where rank 0 has ",
                                  printable(wanted)));
      }
    }
  }
}

void ReplicaState::check_unchanged() const {
  for (size_t i = 0; i < entries_.size(); ++i) {
    const auto& [title, tensor, shape, dtype, strides] = entries_[i];
    const auto strides_now = i < parameters_.size() ? unusual_strides(tensor) : strides;
    if (tensor.sizes() != shape || tensor.scalar_type() != dtype || tensor.device() != device_ ||
        strides_now != strides) {
      throw UsageError(c10::str(title, " was ", form_of(dtype, shape, strides), " on ", device_,
                                " when DistributedDataParallel wrapped the model, and is now ",
                                form_of(tensor.scalar_type(), tensor.sizes(), strides_now), " on ",
                                tensor.device(), "; convert or move a model before wrapping it"));
    }
  }
}

}  // namespace tensorcall::detail
