#pragma once

#include <atomic>
#include <bitset>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <c10/core/Stream.h>

#include <tensorcall/transport/path.h>

namespace tensorpipe {
class Buffer;
namespace channel {
class Context;
}
}  // namespace tensorpipe

namespace tensorcall::detail {

/// TensorPipe's channels for one type of device. This is all that is particular to the type.
struct DeviceChannels {
  enum class Use : uint8_t { Anywhere, OnOneHost, OnRequest };

  struct Kind {
    TensorChannel channel;
    Use use;
    /// It may return null, or a channel with no devices, where it cannot work.
    std::shared_ptr<tensorpipe::channel::Context> (*create)();
    /// Such a channel knows a peer by its process, and would take a second agent there for it.
    bool serves_one_peer_per_process = false;
    /// A channel that opens handles to the sender's memory has these, as that can fail although the
    /// descriptors agree. The sender makes such a handle, and the receiver throws unless it opens.
    std::string (*make_trial_handle)(c10::Device source) = nullptr;
    void (*open_trial_handle)(const std::string& handle, c10::Device target) = nullptr;
  };

  c10::DeviceType type;
  /// TensorPipe's name for the type, which must be libtorch's too.
  std::string type_name;
  /// The best kind comes first. All workers must have the same list.
  std::vector<Kind> kinds;
  /// A channel queues its copies from or to this memory on the stream.
  tensorpipe::Buffer (*buffer)(void* data, c10::Stream stream);
};

/// Some of the kinds, by their places in the list.
using KindSet = std::bitset<8>;

/// The channels that a set of pipes has for devices. With no kinds it has none.
struct DeviceChannelChoice {
  const DeviceChannels* channels = nullptr;
  KindSet kinds = {};
  /// This flag is set when one of the channels throws.
  std::shared_ptr<std::atomic<bool>> has_failed = {};

  std::vector<const DeviceChannels::Kind*> list() const;
};

/// A device's tensors travel in pieces of at most this size, which is that of cuda_ipc's chunks.
inline constexpr size_t kDevicePieceBytes = size_t{8} << 20U;

/// Returns memory for one piece, which the current stream may overwrite and nobody reads. A pipe
/// cannot skip a tensor, so one for which the device has no room is read into this, piece by piece.
/// The first call for a device allocates it, for the life of the process.
char* discard_buffer(c10::Device device);

/// Only a build with CUDA defines this.
const DeviceChannels& cuda_channels();

/// Returns the channels that agents start with: CUDA's if this build has them, and otherwise null.
const DeviceChannels* device_channels();
/// Gives the agents that start from now on another device's channels, which must live for ever.
void set_device_channels(const DeviceChannels& channels);

}  // namespace tensorcall::detail
