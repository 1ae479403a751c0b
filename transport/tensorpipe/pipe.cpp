#include <algorithm>

#include <c10/core/StreamGuard.h>
#include <tensorpipe/tensorpipe.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/tensorpipe/guarded_channel.h>
#include <tensorcall/transport/tensorpipe/pipe.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

struct Pipe::Piece {
  tensorpipe::Buffer buffer;
  size_t size;
  /// The receiver's device for the piece.
  tensorpipe::Device target;
};

Pipe::Pipe(std::shared_ptr<tensorpipe::Pipe> pipe, std::shared_ptr<BufferPool> buffers,
           const Limits& limits, const DeviceChannels* devices, Callbacks callbacks)
    : pipe_(std::move(pipe)),
      buffers_(std::move(buffers)),
      limits_(limits),
      devices_(devices),
      callbacks_(std::move(callbacks)) {}

std::vector<Pipe::Piece> Pipe::pieces_of(Message& message, PipeMessage::Part part) const {
  std::vector<Piece> pieces;
  for (const std::span<char> piece : PipeMessage::pieces_of(message, part)) {
    pieces.push_back(
        {tensorpipe::CpuBuffer{piece.data()}, piece.size(), {tensorpipe::kCpuDeviceType, 0}});
  }
  for (const Blob& blob : message.blobs) {
    if (!blob.is_on_device()) {
      continue;
    }
    const c10::Device here = blob.storage.device();
    char* const discarded = blob.storage.nbytes() == 0 ? discard_buffer(here) : nullptr;
    for (size_t offset = 0; offset < blob.size; offset += kDevicePieceBytes) {
      char* const data = discarded != nullptr ? discarded : blob.data() + offset;
      pieces.push_back({DeviceBuffer{data, current_stream(here)},
                        std::min(kDevicePieceBytes, blob.size - offset),
                        {devices_->type_name, blob.target.value_or(here).index()}});
    }
  }
  return pieces;
}

void Pipe::write(const PipeMessage& outgoing) {
  Message& message = *outgoing.message;
  const Fence fence = devices_ != nullptr ? message.fence : Fence();
  const c10::MultiStreamGuard aside(side_streams(fence.devices()));
  fence.wait();  // It has passed, but the allocator must learn which streams read the blobs.
  tensorpipe::Message native;
  native.metadata = pack(outgoing.metadata);
  for (const Piece& piece : pieces_of(message, outgoing.metadata.part)) {
    // Naming the target device saves a round trip.
    native.tensors.push_back({piece.buffer, piece.size, piece.target, {}});
  }
  // TensorPipe borrows the memory until it calls back, and a device's until the copy that it has
  // queued by then is done. A failed write fails the pipe, which the read that is always armed
  // reports.
  pipe_->write(std::move(native), [self = shared_from_this(),
                                   held = outgoing.message](const tensorpipe::Error& error) {
    if (error) {
      self->failed_writes_.push_back(held);
    }
  });
}

void Pipe::start_reading() {
  pipe_->readDescriptor([self = shared_from_this()](const tensorpipe::Error& error,
                                                    const tensorpipe::Descriptor& descriptor) {
    if (error) {
      self->callbacks_.on_failure(self, error.what());
      return;
    }
    try {
      self->read(descriptor);
    } catch (const std::exception& refusal) {
      self->callbacks_.on_failure(self, refusal.what());
    }
  });
}

void Pipe::prepare(const std::vector<c10::Device>& devices) {
  for (const c10::Device device : devices) {
    if (first_message_ || devices_ == nullptr || device.type() != devices_->type) {
      Reader::fail("this pipe has no channel to " + device.str());
    }
    if (std::ranges::find(streams_, device, &c10::Stream::device) == streams_.end()) {
      use_device(device);
      streams_.push_back(side_streams(device).front());
    }
  }
}

void Pipe::read(const tensorpipe::Descriptor& descriptor) {
  auto metadata = unpack<PipeMessage::Metadata>(descriptor.metadata);
  const std::vector<c10::Device> devices = devices_of(metadata.manifest);
  prepare(devices);
  const c10::MultiStreamGuard aside(streams_);
  const bool is_first = std::exchange(first_message_, false);
  const auto room = [&] {
    return make_room(std::move(metadata.manifest), *buffers_,
                     is_first ? 0 : limits_.max_message_bytes, devices);
  };
  const bool is_whole =
      is_first || devices_ != nullptr || metadata.part == PipeMessage::Part::Whole;
  const std::shared_ptr<IncomingMessage> incoming =
      is_whole ? std::shared_ptr<IncomingMessage>(new IncomingMessage{room()})
               : callbacks_.reassemble(metadata.serial, room);

  const std::vector<Piece> pieces = pieces_of(incoming->message, metadata.part);
  const auto fits = [](const Piece& piece, const tensorpipe::Descriptor::Tensor& sent) {
    return sent.length == piece.size && sent.targetDevice == piece.target &&
           sent.sourceDevice.type == piece.target.type;
  };
  if (!descriptor.payloads.empty() || !std::ranges::equal(pieces, descriptor.tensors, fits)) {
    Reader::fail("its data does not fit its manifest");
  }
  tensorpipe::Allocation allocation;
  for (const Piece& piece : pieces) {
    allocation.tensors.push_back({piece.buffer});
  }
  pipe_->read(std::move(allocation),
              [self = shared_from_this(), placeholder = metadata.placeholder, incoming,
               streams = streams_](const tensorpipe::Error& error) {
                if (!error && --incoming->missing_parts == 0) {
                  {
                    // The copies to a device are only queued by now.
                    const c10::MultiStreamGuard copying(streams);
                    incoming->message.fence = Fence({}, incoming->message.device_storages());
                  }
                  self->callbacks_.on_message(self, placeholder, std::move(incoming->message));
                }
              });
  start_reading();
}

void Pipe::close() {
  pipe_->close();
}

}  // namespace tensorcall::detail
