#pragma once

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
    /// May give null, or a channel with no devices, where it cannot work.
    std::shared_ptr<tensorpipe::channel::Context> (*create)();
    /// It knows a peer by its process alone, and would take a second agent there for the first.
    bool serves_one_peer_per_process = false;
  };

  c10::DeviceType type;
  /// TensorPipe's name for the type.
  std::string type_name;
  /// The best first. All workers must have the same list.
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

  std::vector<const DeviceChannels::Kind*> list() const;
};

/// Only in a build with CUDA.
const DeviceChannels& cuda_channels();

/// Those that agents start with: CUDA's if this build has them, and otherwise null.
const DeviceChannels* device_channels();
/// Gives the agents that start from now on another device's. They must live for ever.
void set_device_channels(const DeviceChannels& channels);

}  // namespace tensorcall::detail
