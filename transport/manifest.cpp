#include <algorithm>
#include <bit>

#include <tensorcall/transport/manifest.h>
#include <tensorcall/wire/reader.h>

namespace tensorcall::detail {
namespace {

// A sender counts a message before it adds the attachments. The most that they can add is a ticket
// for each reference, which is less than this and has at least one byte among the values.
constexpr uint64_t kAttachmentBytesPerByte = 32;

bool is_bulk(uint64_t size) {
  return size > kMaxInlineTensorBytes;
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
  uint64_t room = max_bytes;
  const auto take = [&](uint64_t size, uint64_t exempt) {
    if (!is_bulk(size)) {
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
  for (const uint64_t size : manifest.blob_sizes) {
    take(size, 0);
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
  }
  return manifest;
}

Message make_room(Manifest manifest, BufferPool& buffers, uint64_t max_bytes) {
  check_manifest(manifest, max_bytes);
  Message message{std::bit_cast<Header>(manifest.header), std::move(manifest.small_body)};
  if (manifest.large_body_size != 0) {
    message.body.resize(manifest.large_body_size);
  }
  for (const uint64_t size : manifest.blob_sizes) {
    message.blobs.push_back(buffers.allocate(size));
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
    split(blob.data(), blob.size);
  }
  return pieces;
}

}  // namespace tensorcall::detail
