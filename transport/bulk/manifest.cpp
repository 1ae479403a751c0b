#include <algorithm>
#include <bit>

#include <ATen/ops/empty.h>

#include <tensorcall/transport/bulk/manifest.h>
#include <tensorcall/wire/attachment.h>
#include <tensorcall/wire/reader.h>

namespace tensorcall::detail {
namespace {

bool is_bulk(uint64_t size) {
  return size > kMaxInlineTensorBytes;
}

std::optional<BlobPlace> place_of(const Manifest& manifest, size_t blob) {
  return manifest.blob_places.empty() ? std::nullopt : manifest.blob_places[blob];
}

void check_manifest(const Manifest& manifest, uint64_t max_bytes) {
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
  uint64_t room = max_bytes;
  const auto take = [&](uint64_t size, uint64_t exempt, bool may_be_small = false) {
    if (may_be_small ? size == 0 : !is_bulk(size)) {
      Reader::fail("something small was sent as bulk");
    }
    if (size - exempt > room || exempt / kAttachmentBytesPerByte > max_bytes) {
      Reader::fail("it is larger than limits.max_message_bytes");
    }
    room -= size - exempt;
  };
  if (has_large_body) {
    take(manifest.large_body_size, attachments);
  }
  for (size_t blob = 0; blob < manifest.blob_sizes.size(); ++blob) {
    const uint64_t size = manifest.blob_sizes[blob];
    const bool is_intact_flag =
        size == kIntactFlagBytes && blob != 0 && blob + 1 == manifest.blob_sizes.size();
    take(size, is_intact_flag ? size : 0, is_intact_flag || place_of(manifest, blob).has_value());
  }
}

Blob allocate_for(c10::Device target, bool is_on_device, uint64_t size, BufferPool& buffers,
                  c10::ArrayRef<c10::Device> devices) {
  if (is_on_device && std::ranges::count(devices, target) == 0) {
    Reader::fail("it cannot come to " + target.str() + " this way");
  }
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

}  // namespace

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
                  c10::ArrayRef<c10::Device> devices) {
  check_manifest(manifest, max_bytes);
  Message message{std::bit_cast<Header>(manifest.header), std::move(manifest.small_body)};
  if (manifest.large_body_size != 0) {
    message.body.resize(manifest.large_body_size);
  }
  for (const uint64_t size : manifest.blob_sizes) {
    const auto place = place_of(manifest, message.blobs.size());
    if (place) {
      const c10::Device target = device_of_code(place->target);
      message.blobs.push_back(allocate_for(target, place->is_on_device, size, buffers, devices));
      message.blobs.back().target = target;
    } else {
      message.blobs.push_back(buffers.allocate(size));
    }
  }
  return message;
}

std::vector<std::span<char>> bulk_of(Message& message, size_t piece_bytes) {
  std::vector<std::span<char>> pieces;
  const auto split = [&](char* data, size_t size) {
    for (size_t offset = 0; offset < size; offset += piece_bytes) {
      pieces.emplace_back(data + offset, std::min(piece_bytes, size - offset));
    }
  };
  if (is_bulk(message.body.size())) {
    split(message.body.data(), message.body.size());
  }
  for (const Blob& blob : message.blobs) {
    if (!blob.is_on_device()) {
      split(blob.data(), blob.size);
    }
  }
  return pieces;
}

}  // namespace tensorcall::detail
