#include <algorithm>

#include <c10/core/StreamGuard.h>
#include <tensorpipe/tensorpipe.h>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/bulk/manifest.h>
#include <tensorcall/transport/tensorpipe/guarded_channel.h>
#include <tensorcall/transport/tensorpipe/pipe.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

struct Pipe::Piece {
  tensorpipe::Buffer buffer;
  size_t size;
  /// On the receiver.
  tensorpipe::Device target;
};

Pipe::Pipe(std::shared_ptr<tensorpipe::Pipe> pipe, std::shared_ptr<BufferPool> buffers,
           const Limits& limits, const DeviceChannels* devices, Callbacks callbacks)
    : pipe_(std::move(pipe)),
      buffers_(std::move(buffers)),
      limits_(limits),
      devices_(devices),
      callbacks_(std::move(callbacks)) {}

std::vector<Pipe::Piece> Pipe::pieces_of(Message& message, Parcel::Part part) const {
  std::vector<Piece> pieces;
  for (const std::span<char> piece : Parcel::pieces_of(message, part)) {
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

void Pipe::write(const Parcel& parcel) {
  Message& message = *parcel.message;
  const Fence fence = devices_ != nullptr ? message.fence : Fence();
  const c10::MultiStreamGuard aside(side_streams(fence.devices()));
  fence.wait();  // It has passed, but the allocator must learn which streams read the blobs.
  tensorpipe::Message outgoing;
  outgoing.metadata = pack(parcel.label);
  for (const Piece& piece : pieces_of(message, parcel.label.part)) {
    // Naming the target device saves a round trip.
    outgoing.tensors.push_back({piece.buffer, piece.size, piece.target, {}});
  }
  // TensorPipe borrows the memory until it calls back, and a device's until the copy that it has
  // queued by then is done. A failed write fails the pipe, which the read that is always armed
  // reports.
  pipe_->write(std::move(outgoing),
               [self = shared_from_this(), held = parcel.message](const tensorpipe::Error& error) {
                 if (error) {
                   self->failed_writes_.push_back(held);
                 }
               });
}

void Pipe::start_reading() {
  pipe_->readDescriptor([self = shared_from_this()](const tensorpipe::Error& error,
                                                    const tensorpipe::Descriptor& descriptor) {
    if (error) {
      self->fail(error.what());
      return;
    }
    try {
      self->read(descriptor);
    } catch (const std::exception& refusal) {
      self->fail(refusal.what());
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
  auto label = unpack<Parcel::Label>(descriptor.metadata);
  const std::vector<c10::Device> devices = devices_of(label.manifest);
  prepare(devices);
  const c10::MultiStreamGuard aside(streams_);
  const bool is_first = std::exchange(first_message_, false);
  const auto room = [&] {
    return make_room(std::move(label.manifest), *buffers_, is_first ? 0 : limits_.max_message_bytes,
                     devices);
  };
  const bool is_whole = is_first || devices_ != nullptr || label.part == Parcel::Part::Whole;
  const std::shared_ptr<Arrival> arrival = is_whole ? std::shared_ptr<Arrival>(new Arrival{room()})
                                                    : callbacks_.meet(label.serial, room);

  const std::vector<Piece> pieces = pieces_of(arrival->message, label.part);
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
  pipe_->read(std::move(allocation), [self = shared_from_this(), ticket = label.ticket, arrival,
                                      streams = streams_](const tensorpipe::Error& error) {
    if (!error && --arrival->missing_parts == 0) {
      {
        // The copies to a device are only queued by now.
        const c10::MultiStreamGuard copying(streams);
        arrival->message.fence = Fence({}, arrival->message.device_storages());
      }
      self->callbacks_.on_message(self, ticket, std::move(arrival->message));
    }
  });
  start_reading();
}

void Pipe::fail(std::string cause) {
  // The owner closes it. Any sooner, and the peer's reaction could be taken for the cause.
  callbacks_.on_failure(shared_from_this(), std::move(cause));
}

void Pipe::close() {
  pipe_->close();
}

}  // namespace tensorcall::detail
