#include <algorithm>
#include <bit>

#include <ATen/ops/empty.h>

#include <tensorcall/transport/bulk/manifest.h>
#include <tensorcall/wire/attachment.h>
#include <tensorcall/wire/reader.h>

namespace tensorcall::detail {
namespace {

// No host has the memory to send more, so a larger claim is a lie.
constexpr uint64_t kMostRefusedBytes = uint64_t{1} << 44U;

bool is_bulk(uint64_t size) {
  return size > kMaxInlineTensorBytes;
}

std::optional<BlobPlace> place_of(const Manifest& manifest, size_t blob) {
  return manifest.blob_places.empty() ? std::nullopt : manifest.blob_places[blob];
}

bool is_intact_flag(const Manifest& manifest, size_t blob) {
  return manifest.blob_sizes[blob] == kIntactFlagBytes && blob != 0 &&
         blob + 1 == manifest.blob_sizes.size();
}

/// Returns whether the message is within the limit, and throws if no worker would have sent it.
bool check_manifest(const Manifest& manifest, uint64_t max_bytes) {
  const bool has_large_body = manifest.large_body_size != 0;
  if (is_bulk(manifest.small_body.size()) || (has_large_body && !manifest.small_body.empty())) {
    Reader::fail("its manifest is too long");
  }
  const uint64_t attachments = std::bit_cast<Header>(manifest.header).trailer_size;
  if (attachments > manifest.small_body.size() + manifest.large_body_size) {
    Reader::fail("its attachments are longer than it is");
  }
  // Each blob belongs to a tensor that the body describes.
  if (!manifest.blob_places.empty() &&
      (manifest.blob_places.size() != manifest.blob_sizes.size() ||
       std::ranges::none_of(manifest.blob_places,
                            [](const auto& place) { return place.has_value(); }) ||
       manifest.blob_places.size() > manifest.small_body.size() + manifest.large_body_size)) {
    Reader::fail("its blobs' places do not fit it");
  }
  // Even a message that is refused needs its attachments, and its bulk has to be counted off.
  if (has_large_body && attachments / kAttachmentBytesPerByte > max_bytes) {
    Reader::fail("its attachments are larger than limits.max_message_bytes allows");
  }
  uint64_t total = 0;
  const auto take = [&](uint64_t size, uint64_t exempt, bool may_be_small = false) {
    if (may_be_small ? size == 0 : !is_bulk(size)) {
      Reader::fail("something small was sent as bulk");
    }
    if (size - exempt > std::max(max_bytes, kMostRefusedBytes) - total) {
      Reader::fail("it is far larger than limits.max_message_bytes");
    }
    total += size - exempt;
  };
  if (has_large_body) {
    take(manifest.large_body_size, attachments);
  }
  for (size_t blob = 0; blob < manifest.blob_sizes.size(); ++blob) {
    const uint64_t size = manifest.blob_sizes[blob];
    const bool is_flag = is_intact_flag(manifest, blob);
    take(size, is_flag ? size : 0, is_flag || place_of(manifest, blob).has_value());
  }
  return total <= max_bytes;
}

Blob allocate_for(c10::Device target, bool is_on_device, uint64_t size, BufferPool& buffers) {
  if (!is_on_device && is_bulk(size)) {
    return buffers.allocate(size);
  }
  const auto options = at::TensorOptions(is_on_device ? target : c10::kCPU).dtype(c10::kByte);
  try {
    return {at::empty({static_cast<int64_t>(size)}, options).storage(), 0, size};
  } catch (const c10::OutOfMemoryError&) {
    if (!is_on_device) {
      throw;
    }
    return {at::empty({0}, options).storage(), 0, size};
  }
}

/// Makes the room for a message's bulk, or with a refusal for the little of it that is kept.
void allocate_bulk(const Manifest& manifest, BufferPool& buffers, const PresentBlobs& present,
                   Message& message) {
  const bool is_refused = message.refusal != Refusal::None;
  if (const uint64_t size = manifest.large_body_size; size != 0) {
    // A body starts with all that says which call it belongs to.
    const uint64_t kept = kMaxInlineTensorBytes + message.header.trailer_size;
    buffers.allocate_with(
        [&] { message.body = Bytes(is_refused ? std::min(size, kept) : size, '\0'); });
    message.skipped_body_bytes = size - message.body.size();
  }
  for (size_t blob = 0; blob < manifest.blob_sizes.size(); ++blob) {
    const uint64_t size = manifest.blob_sizes[blob];
    const auto place = place_of(manifest, blob);
    const bool is_on_device = place && place->is_on_device;
    const c10::Device target = place ? device_of_code(place->target) : c10::kCPU;
    const bool is_skipped = is_refused && !is_intact_flag(manifest, blob);
    Blob& added = message.blobs.emplace_back();
    if (!is_skipped && present.contains(blob)) {
      added = present.at(blob);
    } else if (place || is_skipped) {
      added = allocate_for(target, is_on_device, is_skipped ? 0 : size, buffers);
    } else {
      added = buffers.allocate(size);
    }
    added.size = size;
    added.target = place ? std::optional(target) : std::nullopt;
  }
}

}  // namespace

uint64_t bulk_bytes_of(const Message& message) {
  const bool has_large_body = is_bulk(message.body.size() + message.skipped_body_bytes);
  return message.total_bytes() - (has_large_body ? 0 : message.body.size());
}

Manifest take_manifest(Message& message) {
  Manifest manifest{std::bit_cast<std::array<uint64_t, 3>>(message.header), {}, 0, {}};
  if (is_bulk(message.body.size())) {
    manifest.large_body_size = message.body.size();
  } else {
    manifest.small_body = std::exchange(message.body, {});
  }
  for (const Blob& blob : message.blobs) {
    manifest.blob_sizes.push_back(blob.size);
    if (blob.target) {
      manifest.blob_places.resize(message.blobs.size());
      manifest.blob_places[manifest.blob_sizes.size() - 1] = {code_of(*blob.target),
                                                              blob.is_on_device()};
    }
  }
  return manifest;
}

std::vector<c10::Device> devices_of(const Manifest& manifest) {
  std::vector<c10::Device> devices;
  for (const auto& place : manifest.blob_places) {
    if (place && place->is_on_device) {
      const c10::Device device = device_of_code(place->target);
      if (std::ranges::count(devices, device) == 0) {
        devices.push_back(device);
      }
    }
  }
  return devices;
}

Message make_room(Manifest manifest, BufferPool& buffers, uint64_t max_bytes,
                  c10::ArrayRef<c10::Device> devices, const PresentBlobs& present) {
  const bool is_within_limit = check_manifest(manifest, max_bytes);
  for (const c10::Device device : devices_of(manifest)) {
    if (std::ranges::count(devices, device) == 0) {
      Reader::fail("it cannot come to " + device.str() + " this way");
    }
  }
  Message message{std::bit_cast<Header>(manifest.header), std::move(manifest.small_body)};
  message.refusal = is_within_limit ? Refusal::None : Refusal::OverLimit;
  try {
    allocate_bulk(manifest, buffers, present, message);
  } catch (const std::bad_alloc&) {
    message.blobs.clear();
    buffers.free_idle();
    message.refusal = Refusal::OutOfMemory;
    allocate_bulk(manifest, buffers, present, message);
  }
  return message;
}

std::vector<BulkPiece> bulk_of(Message& message, size_t piece_bytes) {
  std::vector<BulkPiece> pieces;
  const auto split = [&](char* data, size_t size) {
    for (size_t offset = 0; offset < size; offset += piece_bytes) {
      pieces.push_back(
          {data == nullptr ? nullptr : data + offset, std::min(piece_bytes, size - offset)});
    }
  };
  if (const uint64_t skipped = message.skipped_body_bytes; is_bulk(message.body.size() + skipped)) {
    // The sender cuts where a refusal would, since it cannot know whether there is one.
    char* const body = message.body.data();
    const size_t values = message.body.size() - message.header.trailer_size;
    const size_t start = std::min(values, kMaxInlineTensorBytes);
    split(body, start);
    split(skipped != 0 ? nullptr : body + start, values + skipped - start);
    split(body + values, message.header.trailer_size);
  }
  for (const Blob& blob : message.blobs) {
    if (!blob.is_on_device()) {
      split(blob.storage.nbytes() == 0 ? nullptr : blob.data(), blob.size);
    }
  }
  return pieces;
}

}  // namespace tensorcall::detail
