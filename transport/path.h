#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace tensorcall {

/// What carries the small messages to a peer.
enum class LinkKind : uint8_t {
  /// There is no link yet, or not any more.
  None,
  /// The peer is this worker itself.
  Local,
  /// Shared memory.
  Ring,
  Socket,
  ProcessGroup,
};

/// What carries large tensors, and those of devices. Later versions may have up to 32 kinds.
enum class TensorChannel : uint8_t {
  /// A socket: that of a TensorPipe pipe, or for a message of middling size that of the link.
  Basic,
  /// Cross-memory attach: threads of the receiver copy straight out of the sender's memory.
  Cma,
  /// The same copy for a message of middling size, made by the thread that receives it.
  DirectRead,
  ProcessGroup,
  /// TensorPipe's channels between GPUs: in one process, on one host, over InfiniBand, and
  /// anywhere.
  CudaXth,
  CudaIpc,
  CudaGdr,
  CudaBasic,
  /// A device's tensors were sent to it by way of this host's pinned memory.
  PinnedHost,
};

/// These return "ring", "direct_read" and so on.
std::string to_string(LinkKind link);
std::string to_string(TensorChannel channel);

/// The ways between a worker and one peer.
struct Path {
  LinkKind link = LinkKind::None;
  /// The channels that have been set up or used, in either direction.
  std::vector<TensorChannel> channels = {};
};

/// What a worker has sent to its peers, by the way it went.
struct Traffic {
  /// Messages over control links.
  uint64_t link_messages = 0;
  /// Messages through TensorPipe, and their bytes.
  uint64_t pipe_messages = 0;
  uint64_t pipe_bytes = 0;
  /// Messages over the ProcessGroup backend.
  uint64_t process_group_messages = 0;
  /// The link messages that went straight into shared memory.
  uint64_t ring_messages = 0;
  /// Bytes of large messages that a peer on this host has copied out of this process, or mapped.
  uint64_t direct_bytes = 0;
  /// Bytes of devices' tensors that went through a channel between devices, and by way of the host.
  uint64_t device_bytes = 0;
  uint64_t staged_bytes = 0;
  /// Bytes of the messages of middling size that went over a link's socket.
  uint64_t link_bytes = 0;
};

namespace detail {

/// The channels that have been used with one peer. Any thread may call any method.
class ChannelSet {
 public:
  void add(TensorChannel channel) {
    bits_.fetch_or(1U << static_cast<unsigned>(channel), std::memory_order_relaxed);
  }
  std::vector<TensorChannel> list() const;

 private:
  std::atomic<uint32_t> bits_ = 0;
};

}  // namespace detail
}  // namespace tensorcall
