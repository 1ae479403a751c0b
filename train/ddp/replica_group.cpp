#include <algorithm>
#include <optional>

#include <c10/core/InferenceMode.h>

#include <tensorcall/base/cpu_quota.h>
#include <tensorcall/base/environment.h>
#include <tensorcall/base/error.h>
#include <tensorcall/train/ddp/replica_group.h>
#include <tensorcall/transport/process_group/group_failure.h>
#include <tensorcall/transport/rendezvous/group_config.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

/// Bounds the memory that a broadcast takes beside the tensors themselves.
constexpr size_t kBroadcastBytes = size_t{64} << 20U;

at::Tensor byte_view(const at::Tensor& contiguous) {
  return contiguous.as_strided({contiguous.numel()}, {1}).view(at::kByte);
}

/// The tensor itself if its bytes are its values in order, and otherwise a copy of which that
/// holds.
at::Tensor plain_form(const at::Tensor& tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous();
}

/// Copies `values` into `target`, which is `tensor` or an alias of it. If it is expanded, each of
/// its numbers is written once.
void overwrite(const at::Tensor& tensor, const at::Tensor& target, const at::Tensor& values) {
  at::Tensor to = target;
  at::Tensor from = values;
  for (int64_t dimension = 0; dimension < target.dim(); ++dimension) {
    if (target.stride(dimension) == 0 && target.size(dimension) > 1) {
      to = to.narrow(dimension, 0, 1);
      from = from.narrow(dimension, 0, 1);
    }
  }
  to.copy_(from);
  // The sender's tensor may not be expanded, and then its values need memory of their own.
  if (!to.is_same(target) && !target.equal(values)) {
    tensor.set_data(values);
  }
}

}  // namespace

ReplicaGroup::ReplicaGroup(c10::intrusive_ptr<c10d::Backend> backend, c10::Device device)
    : backend_(std::move(backend)), device_(device) {
  if (!backend_) {
    throw UsageError("DistributedDataParallel was given a null process group");
  }
  if (size() > 1 && size() <= HostSum::kMostRanks && backend_->getBackendName() == "gloo") {
    share_memory();
  }
}

void ReplicaGroup::share_memory() {
  using Address = std::optional<SharedFile::Address>;
  const bool is_wanted = device_.is_cpu() && has_time_to_spin() &&
                         env_flag("TENSORCALL_SAME_HOST_SHORTCUTS").value_or(true);
  auto file =
      is_wanted && rank() == 0 ? SharedFile::create(HostSum::file_size(size())) : std::nullopt;
  const auto address =
      unpack<Address>(gather_text(pack(file ? Address(file->address()) : std::nullopt)).front());
  if (is_wanted && address && !file) {
    file = SharedFile::open(*address);
  }
  host_sum_ = file ? HostSum::map(*file, rank(), size()) : nullptr;
  if (std::ranges::min(gather_number(host_sum_ ? 1 : 0)) == 0) {
    host_sum_.reset();
  }
}

ReplicaGroup::WorkPtr ReplicaGroup::start_sum(const at::Tensor& tensor) {
  std::vector tensors{tensor.is_complex() ? at::view_as_real(tensor) : tensor};
  WorkPtr work;
  attempt([&] { work = backend_->allreduce(tensors); });
  return work;
}

void ReplicaGroup::wait(const WorkPtr& work) {
  attempt([&] { work->wait(); });
}

void ReplicaGroup::sum(const at::Tensor& tensor) {
  const auto all_reduce = [&] { wait(start_sum(tensor)); };
  host_sum_ && !failure_ ? host_sum_->sum(tensor, all_reduce) : all_reduce();
}

void ReplicaGroup::broadcast(const std::vector<at::Tensor>& tensors, int root, Write write) {
  size_t first = 0;
  size_t bytes = 0;
  for (size_t end = 1; end <= tensors.size(); ++end) {
    bytes += tensors[end - 1].nbytes();
    if (bytes >= kBroadcastBytes || (end == tensors.size() && bytes > 0)) {
      broadcast_together(at::TensorList(tensors).slice(first, end - first), root, write);
      first = end;
      bytes = 0;
    }
  }
}

void ReplicaGroup::broadcast_together(at::TensorList tensors, int root, Write write) {
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> plain;
  std::vector<at::Tensor> parts;
  for (const at::Tensor& tensor : tensors) {
    targets.push_back(write == Write::Seen ? tensor : tensor.variable_data());
    parts.push_back(byte_view(plain.emplace_back(plain_form(targets.back()))));
  }
  std::vector message{at::cat(parts)};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  attempt([&] { backend_->broadcast(message, options)->wait(); });
  if (rank() == root) {
    return;
  }
  int64_t offset = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::optional<c10::InferenceMode> inference;
    if (tensors[i].is_inference()) {
      inference.emplace();  // Only this mode may change a tensor that was made in it.
    }
    parts[i].copy_(message[0].narrow(0, offset, parts[i].numel()));
    offset += parts[i].numel();
    if (!plain[i].is_same(targets[i])) {
      overwrite(tensors[i], targets[i], plain[i]);
    }
  }
}

std::vector<at::Tensor> ReplicaGroup::gather(const at::Tensor& tensor) {
  std::vector mine{byte_view(tensor.to(device_).contiguous())};
  std::vector<at::Tensor> all(size());
  std::vector<std::vector<at::Tensor>> rooms(1);
  for (at::Tensor& part : all) {
    part = at::empty(tensor.sizes(), tensor.options().device(device_));
    rooms[0].push_back(byte_view(part));
  }
  if (tensor.numel() > 0) {
    attempt([&] { backend_->allgather(rooms, mine)->wait(); });
  }
  return all;
}

std::vector<int64_t> ReplicaGroup::gather_number(int64_t number) {
  // It is made on the device and all are read together, because each copy waits for the stream.
  const at::Tensor mine = at::full({1}, number, at::TensorOptions(device_).dtype(at::kLong));
  const at::Tensor all = at::cat(gather(mine)).cpu();
  return {all.const_data_ptr<int64_t>(), all.const_data_ptr<int64_t>() + all.numel()};
}

std::vector<at::Tensor> ReplicaGroup::gather_rows(const at::Tensor& rows) {
  return gather_rows(rows, gather_number(rows.size(0)));
}

std::vector<at::Tensor> ReplicaGroup::gather_rows(const at::Tensor& rows,
                                                  const std::vector<int64_t>& counts) {
  std::vector<int64_t> shape = rows.sizes().vec();
  shape[0] = std::ranges::max(counts);
  const at::Tensor padded = at::zeros(shape, rows.options());
  padded.narrow(0, 0, rows.size(0)).copy_(rows);
  std::vector<at::Tensor> all = gather(padded);
  for (size_t i = 0; i < all.size(); ++i) {
    all[i] = all[i].narrow(0, 0, counts[i]);
  }
  return all;
}

std::vector<std::string> ReplicaGroup::gather_text(const std::string& text) {
  const at::Tensor mine = at::empty({std::ssize(text)}, at::kByte);
  std::ranges::copy(text, mine.mutable_data_ptr<uint8_t>());
  std::vector<std::string> texts;
  for (const at::Tensor& part : gather_rows(mine)) {
    const at::Tensor bytes = part.cpu();
    texts.emplace_back(static_cast<const char*>(bytes.const_data_ptr()), bytes.numel());
  }
  return texts;
}

at::Tensor ReplicaGroup::sum_sparse(const at::Tensor& gradient, const at::Tensor& parameter) {
  // Ranks can differ even in how many dimensions are sparse, so that is settled first.
  at::Tensor mine = gradient.defined() ? gradient.coalesce() : gradient;
  const int64_t dimensions =
      std::ranges::min(gather_number(mine.defined() ? mine.sparse_dim() : parameter.dim()));
  const auto sparse_options = parameter.options().layout(at::kSparse);
  if (!mine.defined()) {
    mine = at::_sparse_coo_tensor_with_dims(dimensions, parameter.dim() - dimensions,
                                            parameter.sizes(), sparse_options);
  } else if (mine.sparse_dim() != dimensions) {
    mine = mine.to_dense().to_sparse(dimensions);
  }

  const std::vector<at::Tensor> indices = gather_rows(mine._indices().t());
  std::vector<int64_t> counts(indices.size());
  std::ranges::transform(indices, counts.begin(), [](const auto& rows) { return rows.size(0); });
  const at::Tensor values = at::cat(gather_rows(mine._values(), counts));
  return at::_sparse_coo_tensor_unsafe(at::cat(indices).t().contiguous(), values, parameter.sizes(),
                                       sparse_options)
      .coalesce();
}

void ReplicaGroup::attempt(c10::function_ref<void()> operation) {
  if (!failure_) {
    try {
      operation();
      return;
    } catch (const std::exception&) {
      failure_ = abandon(Failure::thrown(std::current_exception()).message);
    }
  }
  std::rethrow_exception(failure_);
}

std::exception_ptr ReplicaGroup::abandon(const std::string& cause) {
  const GroupFailure found = abandon_group(*backend_, cause);
  const std::string subject = "DistributedDataParallel on rank " + std::to_string(rank());
  const std::string advice = " If replicas can run out of batches at different times, call join().";
  if (found.timed_out) {
    return std::make_exception_ptr(TimeoutError(
        subject + " timed out waiting for the other replicas (" + cause + ")." + advice));
  }
  if (found.lost.empty()) {
    return std::make_exception_ptr(Error(subject + " failed in a collective: " + cause));
  }
  std::vector<std::string> lost;
  lost.reserve(found.lost.size());
  for (const int peer : found.lost) {
    lost.push_back("rank " + std::to_string(peer));
  }
  return std::make_exception_ptr(PeerLostError(
      subject + " lost " + join(lost) + ", which died, exited or gave up after an error." + advice,
      lost.size() == 1 ? name_of_rank(found.lost[0]) : ""));
}

}  // namespace tensorcall::detail
