#include <cstring>
#include <span>
#include <utility>

#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>

#include <tensorcall/base/error.h>
#include <tensorcall/wire/exclusive.h>
#include <tensorcall/wire/writer.h>

namespace tensorcall {

Writer::Writer(const Limits& limits) : limits_(limits) {
  message_.body.reserve(232);  // Most calls then never grow it.
}

Writer::Writer(Writer&&) noexcept = default;
Writer& Writer::operator=(Writer&&) noexcept = default;
Writer::~Writer() = default;

void Writer::write_size(uint64_t size) {
  for (; size >= 0x80; size >>= 7U) {
    message_.body.push_back(static_cast<char>(size | 0x80U));
  }
  message_.body.push_back(static_cast<char>(size));
}

void Writer::write_blob(detail::Blob blob) {
  detail::Blob& added = message_.blobs.emplace_back(std::move(blob));
  if (!added.may_change) {
    return;
  }
  const bool is_owned = detail::owns_its_memory(added.storage);
  if (lending_ == detail::Lending::AnyMemory ||
      (lending_ == detail::Lending::OwnedMemory && is_owned)) {
    added.may_change = false;
    added.is_lent = true;
  } else if (!is_owned) {
    if (added.size > limits_.max_message_bytes) {
      check_size();
    }
    c10::Storage copy =
        allocate_ != nullptr
            ? (*allocate_)(added.size).storage
            : c10::Storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(added.size),
                           c10::GetCPUAllocator(), /*resizable=*/true);
    std::memcpy(copy.mutable_data(), added.data(), added.size);
    added = {std::move(copy), 0, added.size, added.target, false};
  }
}

void Writer::count_tensor(const at::Tensor& tensor) {
  if (++tensors_ > limits_.max_tensors) {
    throw UsageError("the message has more tensors than limits.max_tensors (" +
                     std::to_string(limits_.max_tensors) + ")");
  }
  if (tensor.requires_grad() && c10::GradMode::is_enabled()) {
    gradient_tensors_.push_back(tensor);
  }
}

c10::Device Writer::target_for(c10::Device source) const {
  for (const auto& [from, to] : device_map_) {
    if (from == source) {
      return to;
    }
  }
  if (!source.is_cpu() && !sends_unmapped_to_cpu_) {
    throw UsageError("cannot send a tensor on device " + source.str() +
                     ", which the caller's device map for the callee lacks; add it with "
                     "options.set_device_map, or move the tensor to the CPU");
  }
  return c10::kCPU;
}

void Writer::append(const Writer& other) {
  message_.body += other.message_.body;
  for (detail::Blob blob : other.message_.blobs) {
    if (lending_ == detail::Lending::Never) {
      blob.may_change = true;
      blob.is_lent = false;
    }
    message_.blobs.push_back(std::move(blob));
  }
  gradient_tensors_.insert(gradient_tensors_.end(), other.gradient_tensors_.begin(),
                           other.gradient_tensors_.end());
  tensors_ += other.tensors_;
}

void Writer::check_size() const {
  if (const uint64_t size = message_.total_bytes(); size > limits_.max_message_bytes) {
    throw UsageError("the message has " + std::to_string(size) +
                     " bytes, more than limits.max_message_bytes (" +
                     std::to_string(limits_.max_message_bytes) + ")");
  }
}

detail::Message Writer::take() && {
  gradient_tensors_.clear();
  attachments_ = {};
  return std::move(message_);
}

void Writer::fail_too_deep() const {
  throw UsageError("the value is nested deeper than limits.max_depth (" +
                   std::to_string(limits_.max_depth) + ")");
}

}  // namespace tensorcall
