#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace tensorcall {

/// What carries the small messages to a peer.
enum class LinkKind : uint8_t {
  /// Nothing yet, or not any more.
  None,
  /// The peer is this worker itself.
  Local,
  /// Shared memory.
  Ring,
  Socket,
  ProcessGroup,
};

/// What carries large tensors, and those of devices. Later versions may add to these, up to 32 in
/// all.
enum class TensorChannel : uint8_t {
  /// A TensorPipe pipe over a socket.
  Basic,
  /// A TensorPipe pipe that copies straight out of the sender's memory.
  Cma,
  /// The same copy, made by the receiver without a pipe.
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

/// "ring", "direct_read" and so on.
std::string to_string(LinkKind link);
std::string to_string(TensorChannel channel);

/// The ways between a worker and one peer.
struct Path {
  LinkKind link = LinkKind::None;
  /// Those that have been set up or used, in either direction.
  std::vector<TensorChannel> channels = {};
};

namespace detail {

/// Any thread may call any method.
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
