#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include <tensorcall/transport/bulk/buffer_pool.h>
#include <tensorcall/wire/limits.h>

namespace tensorcall::detail {

/// Handing a message to another thread takes longer than moving a megabyte. So this much bulk at a
/// time is moved by the threads that small calls use, and is the most that those wait behind. There
/// is room for the flags of the calls that borrow it.
inline constexpr uint64_t kMostPromptBulkBytes = (uint64_t{2} << 20U) + 32 * kIntactFlagBytes;

/// Where a blob goes that leaves or reaches a device.
struct BlobPlace {
  /// The receiver's device, as `code_of` encodes it.
  uint16_t target;
  /// Whether the blob travels from device to device, and not through the host.
  bool is_on_device;
};

/// A manifest is a message without its bulk (its blobs, and a large body). The receiver makes
/// room from the manifest, and the two sides then agree on `bulk_of`.
struct Manifest {
  std::array<uint64_t, 3> header;
  Bytes small_body;
  uint64_t large_body_size;
  std::vector<uint64_t> blob_sizes;
  /// There is a place for each blob, or none at all if every blob stays on a CPU.
  std::vector<std::optional<BlobPlace>> blob_places = {};
};

/// Returns how many of the message's bytes its manifest leaves out.
uint64_t bulk_bytes_of(const Message& message);

/// Moves a small body out of the message, into its manifest.
Manifest take_manifest(Message& message);

/// Returns the receiver's devices to which blobs come straight from a device.
std::vector<c10::Device> devices_of(const Manifest& manifest);

/// Blobs that the receiver has by other means and that need no room, by their index.
using PresentBlobs = std::map<uint64_t, Blob>;

/// Allocates the message for its bulk to be read into, on the current streams of `devices`. Throws
/// a ProtocolError if the manifest is unsound or needs another device.
///
/// A message that is over `max_bytes`, or for which there is no memory, is marked as refused and
/// gets room for little of its bulk. A blob for which its device has no memory left gets an empty
/// storage. Reading either fails that one call.
Message make_room(Manifest manifest, BufferPool& buffers, uint64_t max_bytes,
                  c10::ArrayRef<c10::Device> devices = {}, const PresentBlobs& present = {});

struct BulkPiece {
  /// This is null where a refused message has no room, and the bytes are to be thrown away.
  char* data;
  size_t size;
};

/// Returns a large body and the host's blobs in pieces. By default their lengths fit the 32 bits
/// that some backends have.
std::vector<BulkPiece> bulk_of(Message& message, size_t piece_bytes = size_t{1} << 30U);

}  // namespace tensorcall::detail
