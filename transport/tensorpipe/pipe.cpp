#include <algorithm>

#include <tensorpipe/tensorpipe.h>

#include <tensorcall/transport/manifest.h>
#include <tensorcall/transport/tensorpipe/pipe.h>
#include <tensorcall/wire/error.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {

Pipe::Pipe(std::shared_ptr<tensorpipe::Pipe> pipe, std::shared_ptr<BufferPool> buffers,
           const Limits& limits, Callbacks callbacks)
    : pipe_(std::move(pipe)),
      buffers_(std::move(buffers)),
      limits_(limits),
      callbacks_(std::move(callbacks)) {}

void Pipe::write(const Parcel& parcel) {
  tensorpipe::Message outgoing;
  outgoing.metadata = pack(parcel.label);
  for (const std::span<char> piece : Parcel::pieces_of(*parcel.message, parcel.label.part)) {
    // Naming the target device saves a round trip.
    outgoing.tensors.push_back({tensorpipe::CpuBuffer{piece.data()},
                                piece.size(),
                                tensorpipe::Device{tensorpipe::kCpuDeviceType, 0},
                                {}});
  }
  // TensorPipe borrows the memory until it calls back. A failed write fails the pipe, which the
  // read that is always armed reports.
  pipe_->write(std::move(outgoing), [held = parcel.message](const tensorpipe::Error&) {});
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

void Pipe::read(const tensorpipe::Descriptor& descriptor) {
  auto label = unpack<Parcel::Label>(descriptor.metadata);
  const bool is_first = std::exchange(first_message_, false);
  const auto room = [&] {
    return make_room(std::move(label.manifest), *buffers_,
                     is_first ? 0 : limits_.max_message_bytes);
  };
  const std::shared_ptr<Arrival> arrival = is_first || label.part == Parcel::Part::Whole
                                               ? std::shared_ptr<Arrival>(new Arrival{room()})
                                               : callbacks_.meet(label.serial, room);

  const std::vector<std::span<char>> pieces = Parcel::pieces_of(arrival->message, label.part);
  if (!descriptor.payloads.empty() ||
      !std::ranges::equal(pieces, descriptor.tensors, {}, std::ranges::size,
                          &tensorpipe::Descriptor::Tensor::length)) {
    Reader::fail("its data does not fit its manifest");
  }
  tensorpipe::Allocation allocation;
  for (const std::span<char> piece : pieces) {
    allocation.tensors.push_back({tensorpipe::CpuBuffer{piece.data()}});
  }
  pipe_->read(std::move(allocation), [self = shared_from_this(), ticket = label.ticket,
                                      arrival](const tensorpipe::Error& error) {
    if (!error && --arrival->missing_parts == 0) {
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
