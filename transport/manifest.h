#pragma once

#include <array>
#include <span>
#include <vector>

#include <tensorcall/transport/buffer_pool.h>
#include <tensorcall/wire/limits.h>

namespace tensorcall::detail {

/// All of a message but its bulk, for a backend that moves the bulk by itself. The receiver makes
/// room from the manifest, and the two sides then agree on `bulk_of`.
struct Manifest {
  std::array<uint64_t, 3> header;
  Bytes small_body;
  uint64_t large_body_size;
  std::vector<uint64_t> blob_sizes;
};

/// Moves a small body out of the message, into its manifest.
Manifest take_manifest(Message& message);

/// The message, its bulk not yet filled in. Throws a ProtocolError if it is over `max_bytes`.
Message make_room(Manifest manifest, BufferPool& buffers, uint64_t max_bytes);

/// A large body and the blobs, in pieces. By default their lengths fit the 32 bits that some
/// backends have.
std::vector<std::span<char>> bulk_of(Message& message, size_t piece_bytes = size_t{1} << 30U);

}  // namespace tensorcall::detail
