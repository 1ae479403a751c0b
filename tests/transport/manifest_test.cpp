#include <catch2/catch_test_macros.hpp>

#include <tensorcall/base/error.h>
#include <tensorcall/transport/bulk/manifest.h>

namespace tensorcall::detail {
namespace {

TEST_CASE("a manifest that lies about where its blobs go is refused", "[bad_messages]") {
  using Places = std::vector<std::optional<BlobPlace>>;
  const auto buffers = std::make_shared<BufferPool>(0);
  const auto room_for = [&](const std::vector<uint64_t>& sizes, const Places& places) {
    return make_room({{}, "ab", 0, sizes, places}, *buffers, 1 << 20);
  };
  const uint16_t gpu = code_of({c10::kCUDA, 99});
  const BlobPlace staged{gpu, false};

  const Message message = room_for({4, 100'000}, {staged, std::nullopt});
  CHECK(message.total_bytes() == 100'006);
  CHECK_FALSE(message.has_device_blobs());

  CHECK_THROWS_AS(room_for({4}, {}), ProtocolError);
  CHECK_THROWS_AS(room_for({0}, {staged}), ProtocolError);
  CHECK_THROWS_AS(room_for({4, 4}, {staged}), ProtocolError);
  CHECK_THROWS_AS(room_for({4, 4, 4}, {staged, staged, staged}), ProtocolError);
  CHECK(room_for({2 << 20}, {staged}).refusal == Refusal::OverLimit);
  CHECK_THROWS_AS(room_for({UINT64_MAX}, {staged}), ProtocolError);
  CHECK_THROWS_AS(room_for({4}, {BlobPlace{0xffff, false}}), ProtocolError);
  // Only a pipe with channels for the device may write into its memory.
  CHECK_THROWS_AS(room_for({4}, {BlobPlace{gpu, true}}), ProtocolError);
}

}  // namespace
}  // namespace tensorcall::detail
