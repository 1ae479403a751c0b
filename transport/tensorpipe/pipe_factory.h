#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include <tensorcall/transport/bulk/direct_reads.h>
#include <tensorcall/transport/rendezvous/addressing.h>
#include <tensorcall/transport/tensorpipe/device_channels.h>

namespace tensorpipe {
class Context;
class Listener;
class Pipe;
}  // namespace tensorpipe

namespace tensorcall::detail {

/// Makes TensorPipe's pipes and listeners, from one thread at a time.
///
/// TensorPipe picks channels by context, and never falls back from one that fails. So there is a
/// context for each of `Basic` and `Cma`, started on first use.
class PipeFactory {
 public:
  PipeFactory(std::string address, std::optional<PortRange> ports, DeviceChannelChoice for_devices);

  const DeviceChannelChoice& for_devices() const { return for_devices_; }

  /// Returns a probe that succeeds while `marker` is unchanged, and lets peers read this process.
  MemoryProbe probe(const std::string& marker);
  /// Both throw an OverloadedError if there is no free port, or too few descriptors for this pipe
  /// and the `unfinished` ones, which are yet to open some of theirs.
  std::shared_ptr<tensorpipe::Listener> listen(TensorChannel channel, size_t unfinished);
  std::shared_ptr<tensorpipe::Pipe> connect(TensorChannel channel, const Endpoint& endpoint,
                                            size_t unfinished);
  /// Returns once every callback has fired.
  void close();

 private:
  tensorpipe::Context& context(TensorChannel channel);

  const std::string address_;
  const std::optional<PortRange> ports_;
  const DeviceChannelChoice for_devices_;
  std::array<std::shared_ptr<tensorpipe::Context>, 2> contexts_;
};

/// The port of a listener from `PipeFactory::listen`.
uint16_t port_of(const tensorpipe::Listener& listener);

}  // namespace tensorcall::detail
