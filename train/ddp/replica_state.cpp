#include <algorithm>
#include <cmath>
#include <numbers>
#include <sstream>
#include <string_view>

#include <torch/nn/module.h>

#include <tensorcall/base/error.h>
#include <tensorcall/train/ddp/replica_state.h>

namespace tensorcall::detail {
namespace {

constexpr std::string_view kFaultMark = "!";

/// Empty for a tensor whose gradient is laid out in the ordinary way.
std::vector<int64_t> unusual_strides(const at::Tensor& tensor) {
  const bool is_unusual = tensor.layout() == at::kStrided && !tensor.is_contiguous() &&
                          tensor.is_non_overlapping_and_dense();
  return is_unusual ? tensor.strides().vec() : std::vector<int64_t>();
}

/// Ranks compare these texts, so they must not follow a rank's locale.
std::ostringstream plain_text() {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  return text;
}

std::string form_of(at::ScalarType dtype, at::IntArrayRef shape, at::IntArrayRef strides) {
  std::ostringstream text = plain_text();
  text << dtype << shape;
  if (!strides.empty()) {
    text << " with strides " << strides;
  }
  return text.str();
}

std::string next_line(std::istream& lines) {
  std::string line;
  return std::getline(lines, line) ? line : "nothing more";
}

std::string title_of(std::string_view kind, const std::string& name) {
  return c10::str(kind, " '", printable(name), "'");
}

/// Two doubles for each tensor: a sum of its numbers under fixed weights, and the sum of their
/// squares. A plain sum would not do, since the updates of a softmax layer add up to zero.
at::Tensor fingerprints(const std::vector<at::Tensor>& tensors, c10::Device device) {
  // Large tensors are taken in pieces, to bound the memory of their copies as doubles.
  constexpr int64_t kPiece = int64_t{1} << 20U;
  const auto doubles = at::TensorOptions(device).dtype(at::kDouble);
  const at::Tensor sums = at::zeros({std::ssize(tensors), 2}, doubles);
  at::Tensor weights = at::empty({0}, doubles);
  for (int64_t i = 0; i < std::ssize(tensors); ++i) {
    const at::Tensor& tensor = tensors[i];
    const at::Tensor real = tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
    for (const at::Tensor& piece : real.flatten().split(kPiece)) {
      if (weights.numel() < piece.numel()) {
        // These lie between -1 and 1 with no pattern, and use no random generator of the user's.
        const at::Tensor squares = at::arange(piece.numel(), doubles).square();
        weights = (squares * std::numbers::phi).frac() * 2 - 1;
      }
      const at::Tensor values = piece.to(at::kDouble);
      sums[i][0].add_(values.dot(weights.narrow(0, 0, values.numel())));
      sums[i][1].add_(values.dot(values));
    }
  }
  return sums;
}

}  // namespace

ReplicaState::ReplicaState(std::shared_ptr<const torch::nn::Module> module,
                           const DataParallelOptions& options)
    : module_(std::move(module)), options_(options) {
  const auto is_new = [&](const at::Tensor& tensor) {
    return tensor.defined() && known_.insert(tensor.unsafeGetTensorImpl()).second;
  };
  for (const auto& item : module_->named_parameters()) {
    if (is_new(item.value())) {
      add(title_of("parameter", item.key()), item.value(), parameters_);
    }
  }
  for (const auto& item : module_->named_buffers()) {
    if (options.broadcast_buffers && is_new(item.value())) {
      add(title_of("buffer", item.key()), item.value(), buffers_);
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
  std::ostringstream text = plain_text();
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

std::string ReplicaState::conversion() const {
  for (size_t i = 0; i < entries_.size(); ++i) {
    const auto& [title, tensor, shape, dtype, strides] = entries_[i];
    const auto strides_now = i < parameters_.size() ? unusual_strides(tensor) : strides;
    if (tensor.sizes() != shape || tensor.scalar_type() != dtype || tensor.device() != device_ ||
        strides_now != strides) {
      return c10::str(title, " was ", form_of(dtype, shape, strides), " on ", device_,
                      " when DistributedDataParallel wrapped the model, and is now ",
                      form_of(tensor.scalar_type(), tensor.sizes(), strides_now), " on ",
                      tensor.device(), "; convert or move a model before wrapping it");
    }
  }
  return {};
}

std::string ReplicaState::change() const {
  const auto find_new = [this](std::string_view kind, const auto& tensors) -> std::string {
    for (const auto& item : tensors) {
      if (item.value().defined() && !known_.contains(item.value().unsafeGetTensorImpl())) {
        return title_of(kind, item.key()) +
               " was added or replaced after DistributedDataParallel wrapped the model, so the "
               "replicas would not keep it equal; change a model before wrapping it, or destroy "
               "the wrapper and wrap it again";
      }
    }
    return {};
  };
  std::string found = conversion();
  if (found.empty()) {
    found = find_new("parameter", module_->named_parameters());
  }
  if (found.empty() && options_.broadcast_buffers) {
    found = find_new("buffer", module_->named_buffers());
  }
  return found;
}

void ReplicaState::refuse_change(ReplicaGroup& group, const std::string& own_change) {
  const std::vector<std::string> all = group.gather_text(own_change);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  throw UsageError(c10::str("the model of rank ", first - all.begin(),
                            " has changed: ", first == all.end() ? "" : printable(*first)));
}

void ReplicaState::check_no_drift(ReplicaGroup& group, uint64_t steps) const {
  const at::Tensor all = at::stack(group.gather(fingerprints(parameters_, device_))).cpu();
  const auto sums = all.accessor<double, 3>();
  for (int64_t i = 0; i < all.size(1); ++i) {
    // Hosts can round one step differently, as when their numbers of threads differ.
    const double rounding = parameters_[i].element_size() < 4 ? 1e-4 : 4e-6;
    const double norm = std::sqrt(sums[0][i][1]);
    const double tolerance = rounding * std::sqrt(static_cast<double>(steps)) * norm;
    for (int64_t rank = 1; rank < all.size(0); ++rank) {
      if (std::abs(sums[rank][i][0] - sums[0][i][0]) > tolerance ||
          std::abs(std::sqrt(sums[rank][i][1]) - norm) > tolerance) {
        throw UsageError(c10::str(
            "the replicas of DistributedDataParallel have drifted apart since join(): ",
            entries_[i].title, " differs between rank 0 and rank ", rank,
            ". An optimizer's state, such as momentum, falls behind on a rank that waits in join() "
            "and does not step. Give join() a function that does all that follows a backward pass, "
            "as in ddp.join([&] { optimizer.step(); })"));
      }
    }
  }
}

}  // namespace tensorcall::detail
