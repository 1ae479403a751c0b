// A multiplexer receives the input, while it has a read and a write of its own under way.

#include <array>
#include <sys/socket.h>

#include <tensorcall/transport/connection/multiplexer.h>

#include "target.h"

namespace tensorcall::fuzz {
namespace {

constexpr uint32_t kOpenChannel = 2;
constexpr size_t kDataBytes = 16;

Refusal run_records(std::string_view bytes) {
  std::array<int, 2> sockets{};
  detail::check_call(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()), "pair");
  detail::Connection peer{detail::Descriptor(sockets[0])};
  const auto connection = std::make_shared<detail::Connection>(detail::Descriptor(sockets[1]));
  require(peer.write(bytes) == bytes.size(), "the input fits the socket");

  Refusal refusal;
  int endings = 0;
  std::string memory(2 * kDataBytes, '\0');
  static detail::EventLoop loop("fuzz");
  loop.post([&] {
    const auto count = [&](const auto&... /*outcome*/) { ++endings; };
    detail::Multiplexer multiplexer(
        loop, {[](uint64_t) {}, [](uint32_t) {}, [&](const std::string& why) { refusal = why; }});
    multiplexer.read(kOpenChannel, memory.data(), kDataBytes, count);
    multiplexer.read_note(kOpenChannel, count);
    multiplexer.write(kOpenChannel, "data", count);
    multiplexer.attach(connection);
    multiplexer.fail("the input has ended");
  });
  loop.finish_tasks();
  require(endings == 3, "each read and write ends once");
  require(memory.ends_with(std::string(kDataBytes, '\0')), "a read stays within its memory");
  return refusal;
}

std::string last_record(uint16_t kind, uint64_t size) {
  const std::array<uint64_t, 2> header{kind | 1U << 16U | uint64_t{kOpenChannel} << 32U, size};
  return std::string(reinterpret_cast<const char*>(header.data()), sizeof header) +
         std::string(size, 'x');
}

/// The kinds are a resumption, an acknowledgment, a note and data.
std::vector<std::string> records_seeds() {
  return {last_record(0, 0) + last_record(1, 0) + last_record(2, 5) + last_record(3, kDataBytes)};
}

}  // namespace

Target records_target() {
  return {"records", run_records, records_seeds};
}

}  // namespace tensorcall::fuzz
