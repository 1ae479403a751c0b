#include <fcntl.h>
#include <random>

#include <catch2/catch_test_macros.hpp>

#include <tensorcall/transport/link/ring.h>

namespace tensorcall::detail {

TEST_CASE("a ring carries any stream intact, however it is cut") {
  const auto writer = Ring::create();
  REQUIRE(writer);
  const auto reader = Ring::open(writer->address());
  REQUIRE(reader);
  std::mt19937 random(1);  // NOLINT(*-msc32-c, *-msc51-cpp, bugprone-random-generator-seed)
  std::string stream(2'000'000, '\0');
  for (char& byte : stream) {
    byte = static_cast<char>(random());
  }
  std::string received;
  for (std::string_view rest = stream; received.size() < stream.size();) {
    const std::string_view part = rest.substr(0, random() % 200'000);
    const size_t half = part.size() / 2;
    rest.remove_prefix(writer->write_whole({part.substr(0, half), part.substr(half)})
                           ? part.size()
                           : writer->write_some(part));
    std::string room(random() % 100'000 + 1, '\0');
    received.append(room, 0, reader->read_some(room));
  }
  CHECK(received == stream);
  CHECK_FALSE(reader->has_data());
  CHECK_FALSE(writer->has_data());
}

TEST_CASE("each side of a ring is woken once, and only if it asked") {
  const auto writer = Ring::create();
  const auto reader = Ring::open(writer->address());
  CHECK(writer->reader_needs_waking());
  CHECK_FALSE(writer->reader_needs_waking());
  reader->ask_for_waking(true);
  reader->ask_for_waking(false);
  CHECK_FALSE(writer->reader_needs_waking());

  const std::string much(1'000'000, 'x');
  CHECK(writer->write_some(much) > 0);
  CHECK_FALSE(reader->writer_needs_waking());
  CHECK(writer->write_some(much) == 0);
  CHECK(reader->writer_needs_waking());
  CHECK_FALSE(reader->writer_needs_waking());
}

TEST_CASE("a ring opens although it has a further seal, as vm.memfd_noexec adds one") {
  const auto ring = Ring::create();
  REQUIRE(::fcntl(ring->address().descriptor, F_ADD_SEALS, F_SEAL_GROW) == 0);
  CHECK(Ring::open(ring->address()));
}

TEST_CASE("a file of another size is not opened as a ring") {
  const auto ring = Ring::create();
  const size_t size = SharedFile::open(ring->address()).value().size();
  CHECK(Ring::open(SharedFile::create(size).value().address()));
  CHECK_FALSE(Ring::open(SharedFile::create(size - 1).value().address()));
  CHECK_FALSE(Ring::open(SharedFile::create(size + 1).value().address()));
}

TEST_CASE("a ring is not opened at an address that has come to mean another file") {
  const auto ring = Ring::create();
  const Ring::Address address = ring->address();
  CHECK_FALSE(Ring::open({address.process, address.descriptor, address.name + "-other"}));
  ring->withdraw_address();
  CHECK_FALSE(Ring::open(address));
}

}  // namespace tensorcall::detail
