#include <algorithm>
#include <utility>

#include <tensorcall/base/error.h>
#include <tensorcall/wire/reader.h>

namespace tensorcall {

Reader::Reader(detail::Message message, const Limits& limits)
    : limits_(limits), message_(std::move(message)) {
  if (message_.header.trailer_size > message_.body.size()) {
    fail("its attachments are longer than it is");
  }
  end_ = message_.body.size() - message_.header.trailer_size;
}

Reader::Reader(Reader&&) noexcept = default;
Reader& Reader::operator=(Reader&&) noexcept = default;
Reader::~Reader() = default;

uint64_t Reader::read_size() {
  uint64_t size = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(view(1).front());
    if (shift == 63 && byte > 1) {
      break;
    }
    size |= static_cast<uint64_t>(byte & 0x7fU) << shift;
    if (byte < 0x80) {
      return size;
    }
  }
  fail("a size has more than 64 bits");
}

size_t Reader::read_count(size_t item_bytes) {
  const uint64_t count = read_size();
  if (count > remaining() / item_bytes) {
    fail_unless_refused("a sequence is longer than the message");
  }
  return count;
}

detail::Blob Reader::read_blob() {
  check_not_refused();
  if (next_blob_ == message_.blobs.size()) {
    fail("a tensor's data is missing");
  }
  // A receiver that has no room on a device gives the blob an empty storage there.
  if (const detail::Blob& blob = message_.blobs[next_blob_];
      blob.is_on_device() && blob.storage.nbytes() == 0) {
    throw ProtocolError("cannot put a tensor of " + std::to_string(blob.size) + " bytes on " +
                        blob.storage.device().str() + ": out of memory");
  }
  await_devices();
  return std::move(message_.blobs[next_blob_++]);
}

detail::Blob Reader::take_last_blob() {
  if (next_blob_ == message_.blobs.size()) {
    return {};
  }
  detail::Blob last = std::move(message_.blobs.back());
  message_.blobs.pop_back();
  return last;
}

void Reader::supply(std::vector<at::Tensor> tensors) {
  supplied_ = std::move(tensors);
}

at::Tensor Reader::take_supplied() {
  if (!supplied_ || tensors_ == supplied_->size()) {
    fail("a tensor is missing");
  }
  await_devices();
  return std::move((*supplied_)[tensors_++]);
}

void Reader::bring_to(c10::Device device) {
  if (std::ranges::find(device_map_, device, &DevicePair::to) == device_map_.end()) {
    host_target_ = device;
  }
}

void Reader::await_devices() {
  if (!std::exchange(awaited_devices_, true)) {
    message_.fence.wait();
  }
}

void Reader::note_device_tensor(const at::Tensor& tensor) {
  detail::add_device_storages(tensor, device_storages_);
}

detail::Fence Reader::fence_after_reading() {
  if (!message_.fence && device_storages_.empty()) {
    return {};
  }
  await_devices();
  return detail::Fence(message_.fence.devices(), device_storages_);
}

void Reader::count_tensor() {
  if (++tensors_ > limits_.max_tensors) {
    fail("it has more tensors than limits.max_tensors");
  }
}

void Reader::finish() {
  check_not_refused();
  if (remaining() != 0 || next_blob_ != message_.blobs.size()) {
    fail("it is longer than its values; does a codec read less than it writes?");
  }
  finished_ = true;
}

void Reader::check_not_refused() const {
  if (message_.refusal == detail::Refusal::None) [[likely]] {
    return;
  }
  const std::string size = std::to_string(message_.total_bytes() - message_.header.trailer_size);
  throw ProtocolError(message_.refusal == detail::Refusal::OutOfMemory
                          ? "cannot receive a message of " + size + " bytes: out of memory"
                          : "the message has " + size +
                                " bytes, more than its receiver's limits.max_message_bytes (" +
                                std::to_string(limits_.max_message_bytes) + ")");
}

void Reader::fail_unless_refused(const char* reason) const {
  check_not_refused();
  fail(reason);
}

void Reader::fail(const std::string& reason) {
  throw ProtocolError("bad message: " + reason);
}

}  // namespace tensorcall
