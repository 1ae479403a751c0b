#include <algorithm>
#include <array>

#include <tensorpipe/tensorpipe.h>

#include <tensorcall/transport/tensorpipe/pipe.h>
#include <tensorcall/wire/error.h>
#include <tensorcall/wire/pack.h>

namespace tensorcall::detail {
namespace {

// Some of TensorPipe's lengths have 32 bits.
constexpr size_t kChunkBytes = size_t{1} << 30U;

/// What goes in a TensorPipe message's metadata.
struct Manifest {
  std::array<uint64_t, 3> header;
  uint64_t ticket;
  Bytes small_body;
  uint64_t large_body_size;
  std::vector<uint64_t> blob_sizes;
};

/// Calls `visit(data, size)` for each piece of a message that travels as a TensorPipe tensor.
template <class Visit>
void for_each_chunk(Message& message, bool with_body, Visit visit) {
  const auto split = [&](char* data, size_t size) {
    for (size_t offset = 0; offset < size; offset += kChunkBytes) {
      visit(tensorpipe::CpuBuffer{data + offset}, std::min(kChunkBytes, size - offset));
    }
  };
  if (with_body) {
    split(message.body.data(), message.body.size());
  }
  for (const Blob& blob : message.blobs) {
    split(blob.data(), blob.size);
  }
}

void check_size(const Manifest& manifest, uint64_t limit) {
  const auto spend = [&](uint64_t size) {
    if (size > limit) {
      Reader::fail("it is larger than limits.max_message_bytes");
    }
    limit -= size;
  };
  spend(manifest.large_body_size);
  std::ranges::for_each(manifest.blob_sizes, spend);
}

}  // namespace

Pipe::Pipe(std::shared_ptr<tensorpipe::Pipe> pipe, std::shared_ptr<BufferPool> buffers,
           const Limits& limits, Callbacks callbacks)
    : pipe_(std::move(pipe)),
      buffers_(std::move(buffers)),
      limits_(limits),
      callbacks_(std::move(callbacks)) {}

void Pipe::write(uint64_t ticket, Message message) {
  // TensorPipe borrows the memory until it calls back.
  const auto held = std::make_shared<Message>(std::move(message));
  const bool large_body = held->body.size() > kMaxInlineTensorBytes;
  Manifest manifest{std::bit_cast<std::array<uint64_t, 3>>(held->header), ticket, {}, 0, {}};
  if (large_body) {
    manifest.large_body_size = held->body.size();
  } else {
    manifest.small_body = std::move(held->body);
  }
  for (const Blob& blob : held->blobs) {
    manifest.blob_sizes.push_back(blob.size);
  }

  tensorpipe::Message outgoing;
  outgoing.metadata = pack(manifest);
  for_each_chunk(*held, large_body, [&](tensorpipe::CpuBuffer buffer, size_t size) {
    // Naming the target device saves a round trip.
    outgoing.tensors.push_back(
        {buffer, size, tensorpipe::Device{tensorpipe::kCpuDeviceType, 0}, {}});
  });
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
  auto manifest = unpack<Manifest>(descriptor.metadata);
  check_size(manifest, std::exchange(first_message_, false) ? 0 : limits_.max_message_bytes);

  const auto message = std::make_shared<Message>(
      Message{std::bit_cast<Header>(manifest.header), std::move(manifest.small_body)});
  const bool large_body = manifest.large_body_size != 0;
  if (large_body) {
    message->body.resize(manifest.large_body_size);
  }
  for (const uint64_t size : manifest.blob_sizes) {
    if (size <= kMaxInlineTensorBytes) {
      Reader::fail("a small tensor was sent as a large one");
    }
    message->blobs.push_back(buffers_->allocate(size));
  }

  tensorpipe::Allocation allocation;
  bool consistent = descriptor.payloads.empty();
  for_each_chunk(*message, large_body, [&](tensorpipe::CpuBuffer buffer, size_t size) {
    const size_t index = allocation.tensors.size();
    consistent &= index < descriptor.tensors.size() && descriptor.tensors[index].length == size;
    allocation.tensors.push_back({buffer});
  });
  if (!consistent || allocation.tensors.size() != descriptor.tensors.size()) {
    Reader::fail("its data does not fit its manifest");
  }

  pipe_->read(std::move(allocation), [self = shared_from_this(), ticket = manifest.ticket,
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
