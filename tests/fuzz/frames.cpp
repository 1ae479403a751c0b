// The two envelopes of a message: a frame on a control link, and a manifest before a bulk transfer.
//
// The first byte of an input chooses between them.

#include <cstring>

#include <tensorcall/transport/bulk/manifest.h>
#include <tensorcall/wire/frame.h>
#include <tensorcall/wire/pack.h>

#include "target.h"

namespace tensorcall::fuzz {
namespace {

using detail::Bytes;
using detail::kFramePrefixBytes;
using detail::kMaxFrameBodyBytes;
using detail::kMaxInlineTensorBytes;
using detail::Manifest;
using detail::Message;

constexpr uint64_t kMessageLimit = 200'000;

/// Where the whole frames at the start of a stream end, and whether one that is too long follows.
std::pair<size_t, bool> scan_frames(std::string_view stream) {
  size_t end = 0;
  for (uint32_t size = 0; stream.size() - end >= sizeof size; end += kFramePrefixBytes + size) {
    std::memcpy(&size, stream.data() + end, sizeof size);
    if (size > kMaxFrameBodyBytes || stream.size() - end < kFramePrefixBytes + size) {
      return {end, size > kMaxFrameBodyBytes};
    }
  }
  return {end, false};
}

/// Four lengths by which the stream is split in turn, the zeros to add to it, and the stream.
Refusal run_stream(Input& input) {
  std::array<size_t, 4> splits{};
  for (size_t& split : splits) {
    const size_t byte = input.byte();
    split = byte < 128 ? byte + 1 : (byte - 127) * 1024;
  }
  // These let a short input fill the longest frame.
  const size_t zeros = input.byte() * size_t{1100};
  const Bytes stream = Bytes(input.rest()) + Bytes(zeros, '\0');

  detail::FrameParser parser;
  Bytes parsed;
  const Refusal refusal = refusal_of([&] {
    for (size_t fed = 0, turn = 0; fed < stream.size(); ++turn) {
      const std::span<char> space = parser.space();
      require(!space.empty() && space.size() <= 2 * kMaxFrameBodyBytes, "the buffer is bounded");
      const size_t wanted = fed + zeros < stream.size() ? splits[turn % splits.size()] : zeros;
      const size_t size = stream.copy(space.data(), std::min(space.size(), wanted), fed);
      parser.commit(size);
      fed += size;
      while (auto message = parser.next()) {
        detail::append_frame(parsed, *message);
        const size_t body = message->body.size();
        const Reader in(std::move(*message));
        require(in.remaining() + in.trailer().size() == body, "values and attachments are all");
      }
    }
  });
  require(stream.starts_with(parsed), "messages come out as they went in");
  if (!refusal) {
    require(scan_frames(stream) == std::pair(parsed.size(), false), "no frame is left behind");
  }
  return refusal;
}

Refusal run_manifest(Input& input) {
  return refusal_of([&] {
    const auto manifest = detail::unpack<Manifest>(Bytes(input.rest()));
    const auto buffers = std::make_shared<detail::BufferPool>(0);
    Message message = detail::make_room(manifest, *buffers, kMessageLimit);

    const uint64_t attachments = message.header.trailer_size;
    require(attachments <= message.body.size(), "attachments lie in the body");
    uint64_t bulk = 0;
    uint64_t allocated = 0;
    for (const auto [data, size] : detail::bulk_of(message)) {
      bulk += size;
      if (data != nullptr) {
        data[0] = data[size - 1] = 1;
        allocated += size;
      }
    }
    require(allocated <= kMessageLimit + detail::kIntactFlagBytes +
                             (manifest.small_body.empty() ? attachments : 0),
            "the limit holds");
    require(bulk + manifest.small_body.size() == message.total_bytes(), "each byte comes one way");
    if (message.refusal != detail::Refusal::None) {
      Reader(std::move(message)).finish();
      require(false, "a refused message fails its reader");
    }
    require(detail::pack(detail::take_manifest(message)) == detail::pack(manifest),
            "the room is that of the manifest");
  });
}

Refusal run_frames(std::string_view bytes) {
  Input input(bytes);
  return input.byte() % 2 == 0 ? run_stream(input) : run_manifest(input);
}

std::vector<std::string> frames_seeds() {
  const detail::Header header{.service = detail::ServiceId::Server, .trailer_size = 3, .id = 7};
  Bytes stream;
  for (const Message& message :
       {Message{header, "values, then abc"}, Message{}, Message{{}, "x"}}) {
    detail::append_frame(stream, message);
  }
  Bytes longest;
  detail::append_frame(longest, {header, Bytes(kMaxFrameBodyBytes, '\0')});
  std::vector<std::string> seeds{Bytes{0, 0, 2, 30, 127, 0} + stream,
                                 Bytes{0, 9, 9, 9, 9, '\xef'} + longest.substr(0, 64)};

  const auto buffers = std::make_shared<detail::BufferPool>(0);
  const size_t large = kMaxInlineTensorBytes + 1;
  for (Message message :
       {Message{header, "small"}, Message{header, Bytes(large, 'x'), {buffers->allocate(large)}},
        Message{header, "abc", {buffers->allocate(large), buffers->allocate(2 * large)}}}) {
    seeds.push_back('\1' + detail::pack(detail::take_manifest(message)));
  }
  return seeds;
}

}  // namespace

Target frames_target() {
  return {"frames", run_frames, frames_seeds};
}

}  // namespace tensorcall::fuzz
