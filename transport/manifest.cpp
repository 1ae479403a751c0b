#include <algorithm>
#include <bit>

#include <tensorcall/transport/manifest.h>
#include <tensorcall/wire/reader.h>

namespace tensorcall::detail {
namespace {

constexpr size_t kPieceBytes = size_t{1} << 30U;

bool is_bulk(uint64_t size) {
  return size > kMaxInlineTensorBytes;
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
  // A sender counts a message before it adds the attachments, which are bounded by their 32 bits.
  if (max_bytes != 0) {
    const uint64_t attachments = std::bit_cast<Header>(manifest.header).trailer_size;
    max_bytes += std::min(attachments, UINT64_MAX - max_bytes);
  }
  const auto check = [&](uint64_t size) {
    if (!is_bulk(size)) {
      Reader::fail("something small was sent as bulk");
    }
    if (size > max_bytes) {
      Reader::fail("it is larger than limits.max_message_bytes");
    }
    max_bytes -= size;
  };
  if (is_bulk(manifest.small_body.size())) {
    Reader::fail("its manifest is too long");
  }
  if (manifest.large_body_size != 0) {
    check(manifest.large_body_size);
  }
  std::ranges::for_each(manifest.blob_sizes, check);

  Message message{std::bit_cast<Header>(manifest.header), std::move(manifest.small_body)};
  if (manifest.large_body_size != 0) {
    message.body.resize(manifest.large_body_size);
  }
  for (const uint64_t size : manifest.blob_sizes) {
    message.blobs.push_back(buffers.allocate(size));
  }
  return message;
}

std::vector<std::span<char>> bulk_of(Message& message) {
  std::vector<std::span<char>> pieces;
  const auto split = [&](char* data, size_t size) {
    for (size_t offset = 0; offset < size; offset += kPieceBytes) {
      pieces.emplace_back(data + offset, std::min(kPieceBytes, size - offset));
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
