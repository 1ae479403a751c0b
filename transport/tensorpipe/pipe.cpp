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

void Pipe::write(uint64_t ticket, Message message) {
  // TensorPipe borrows the memory until it calls back.
  const auto held = std::make_shared<Message>(std::move(message));
  tensorpipe::Message outgoing;
  outgoing.metadata = pack(std::pair(ticket, take_manifest(*held)));
  for (const std::span<char> piece : bulk_of(*held)) {
    // Naming the target device saves a round trip.
    outgoing.tensors.push_back({tensorpipe::CpuBuffer{piece.data()},
                                piece.size(),
                                tensorpipe::Device{tensorpipe::kCpuDeviceType, 0},
                                {}});
  }
  // A failed write fails the pipe, which the read that is always armed reports.
  pipe_->write(std::move(outgoing), [held](const tensorpipe::Error&) {});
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
  auto [ticket, manifest] = unpack<std::pair<uint64_t, Manifest>>(descriptor.metadata);
  const uint64_t max_bytes = std::exchange(first_message_, false) ? 0 : limits_.max_message_bytes;
  const auto message =
      std::make_shared<Message>(make_room(std::move(manifest), *buffers_, max_bytes));

  const std::vector<std::span<char>> pieces = bulk_of(*message);
  if (!descriptor.payloads.empty() ||
      !std::ranges::equal(pieces, descriptor.tensors, {}, std::ranges::size,
                          &tensorpipe::Descriptor::Tensor::length)) {
    Reader::fail("its data does not fit its manifest");
  }
  tensorpipe::Allocation allocation;
  for (const std::span<char> piece : pieces) {
    allocation.tensors.push_back({tensorpipe::CpuBuffer{piece.data()}});
  }
  pipe_->read(std::move(allocation), [self = shared_from_this(), ticket = ticket,
                                      message](const tensorpipe::Error& error) {
    if (!error) {
      self->callbacks_.on_message(self, ticket, std::move(*message));
    }
  });
  start_reading();
}

void Pipe::fail(std::string cause) {
  close();
  callbacks_.on_failure(shared_from_this(), std::move(cause));
}

void Pipe::close() {
  pipe_->close();
}

}  // namespace tensorcall::detail
