#include <algorithm>

#include <c10/core/StreamGuard.h>
#include <tensorpipe/tensorpipe.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/tensorpipe/guarded_channel.h>
#include <tensorcall/transport/tensorpipe/pipe.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

namespace {

struct PipeMetadata {
  uint64_t placeholder;
  Manifest manifest;
};

}  // namespace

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

std::vector<Pipe::Piece> Pipe::pieces_of(Message& message) const {
  std::vector<Piece> pieces;
  // Our connections take a null pointer for bytes that are to be thrown away.
  for (const BulkPiece piece : bulk_of(message)) {
    pieces.push_back(
        {tensorpipe::CpuBuffer{piece.data}, piece.size, {tensorpipe::kCpuDeviceType, 0}});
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

void Pipe::write(uint64_t placeholder, Message message) {
  const auto held = std::make_shared<Message>(std::move(message));
  const Fence fence = devices_ != nullptr ? held->fence : Fence();
  const c10::MultiStreamGuard aside(side_streams(fence.devices()));
  fence.wait();  // It has passed, but the allocator must learn which streams read the blobs.
  tensorpipe::Message native;
  native.metadata = pack(PipeMetadata{placeholder, take_manifest(*held)});
  for (const Piece& piece : pieces_of(*held)) {
    // Naming the target device saves a round trip.
    native.tensors.push_back({piece.buffer, piece.size, piece.target, {}});
  }
  // TensorPipe borrows the memory until it calls back, and a device's until the copy that it has
  // queued by then is done. A failed write fails the pipe, which the read that is always armed
  // reports.
  pipe_->write(std::move(native),
               [self = shared_from_this(), held](const tensorpipe::Error& error) {
                 if (error) {
                   self->failed_writes_.push_back(held);
                 }
               });
}

void Pipe::start_reading() {
  pipe_->readDescriptor([self = shared_from_this()](const tensorpipe::Error& error,
                                                    const tensorpipe::Descriptor& descriptor) {
    if (error) {
      self->callbacks_.on_failure(error.what());
      return;
    }
    try {
      self->read(descriptor);
    } catch (const std::exception& refusal) {
      self->callbacks_.on_failure(refusal.what());
    }
  });
}

void Pipe::prepare(const std::vector<c10::Device>& devices) {
  for (const c10::Device device : devices) {
    if (devices_ == nullptr || device.type() != devices_->type) {
      Reader::fail("this pipe has no channel to " + device.str());
    }
    if (std::ranges::find(streams_, device, &c10::Stream::device) == streams_.end()) {
      use_device(device);
      streams_.push_back(side_streams(device).front());
    }
  }
}

void Pipe::read(const tensorpipe::Descriptor& descriptor) {
  auto metadata = unpack<PipeMetadata>(descriptor.metadata);
  const std::vector<c10::Device> devices = devices_of(metadata.manifest);
  prepare(devices);
  const c10::MultiStreamGuard aside(streams_);
  const auto incoming = std::make_shared<Message>(
      make_room(std::move(metadata.manifest), *buffers_, limits_.max_message_bytes, devices));
  const std::vector<Piece> pieces = pieces_of(*incoming);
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
                if (!error) {
                  {
                    // The copies to a device are only queued by now.
                    const c10::MultiStreamGuard copying(streams);
                    incoming->fence = Fence({}, incoming->device_storages());
                  }
                  self->callbacks_.on_message(placeholder, std::move(*incoming));
                }
              });
  start_reading();
}

void Pipe::close() {
  pipe_->close();
}

}  // namespace tensorcall::detail
