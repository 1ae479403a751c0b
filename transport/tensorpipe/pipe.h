#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <tensorcall/transport/bulk/manifest.h>
#include <tensorcall/transport/tensorpipe/device_channels.h>

namespace tensorpipe {
class Descriptor;
class Pipe;
}  // namespace tensorpipe

namespace tensorcall::detail {

/// Our messages over one TensorPipe pipe. Any thread may `write` or `close`.
class Pipe : public std::enable_shared_from_this<Pipe> {
 public:
  /// TensorPipe calls these on its own threads, or on one that is inside a method of any pipe. So
  /// they must not block, throw or take a lock that such a thread could hold.
  struct Callbacks {
    std::function<void(uint64_t placeholder, Message)> on_message;
    /// The pipe stays open for its owner to close, or the peer's reaction could pass for the cause.
    std::function<void(std::string cause)> on_failure;
  };

  /// `devices` is null for a pipe that has no channel for a device.
  Pipe(std::shared_ptr<tensorpipe::Pipe> pipe, std::shared_ptr<BufferPool> buffers,
       const Limits& limits, const DeviceChannels* devices, Callbacks callbacks);

  /// Reads until the pipe fails.
  void start_reading();
  /// The placeholder travels with the message. See Resequencer.
  void write(uint64_t placeholder, Message message);
  void close();

 private:
  struct Piece;

  /// A piece on a device is copied on that device's current stream.
  std::vector<Piece> pieces_of(Message& message) const;
  /// Starts the devices that a message comes to, and picks a stream on each that is new.
  void prepare(const std::vector<c10::Device>& devices);
  void read(const tensorpipe::Descriptor& descriptor);

  const std::shared_ptr<tensorpipe::Pipe> pipe_;
  const std::shared_ptr<BufferPool> buffers_;
  const Limits limits_;
  const DeviceChannels* const devices_;
  const Callbacks callbacks_;

  // Only TensorPipe's callbacks touch these, and they are serial.
  /// Each device has one stream, since the allocator reuses memory only within a stream.
  std::vector<c10::Stream> streams_;
  /// A channel between devices may still be copying these, until the owner gives the peer up.
  std::vector<std::shared_ptr<Message>> failed_writes_;
};

}  // namespace tensorcall::detail
