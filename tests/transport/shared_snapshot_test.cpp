#include <array>
#include <cstring>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <c10/util/ScopeExit.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <tensorcall/transport/bulk/buffer_pool.h>

namespace tensorcall::detail {
namespace {

constexpr size_t kSnapshotBytes = (size_t{9} << 20U) + 1;

struct SnapshotSender {
  /// Returns the snapshot of a tensor whose bytes all have this value.
  Blob snapshot_of(char value) const {
    const Blob original = pool->allocate(kSnapshotBytes);
    std::memset(original.data(), value, original.size);
    Message message{{}, {}, {original}};
    pool->snapshot(message, Sharing::Shared);
    return message.blobs.front();
  }

  static Blob received(const Blob& snapshot) {
    const SharedSnapshot* shared = BufferPool::shared_snapshot_of(snapshot);
    REQUIRE(shared != nullptr);
    return SharedSnapshot::map(shared->address(), snapshot.size).value();
  }

  static bool holds(const Blob& blob, char value) {
    return std::string_view(blob.data(), blob.size) == std::string(kSnapshotBytes, value);
  }

  std::shared_ptr<BufferPool> pool = std::make_shared<BufferPool>(8 * kSnapshotBytes);
};

}  // namespace

TEST_CASE_METHOD(SnapshotSender, "each receiver of a shared snapshot has a value of its own") {
  Blob snapshot = snapshot_of(1);
  const Blob writer = received(snapshot);
  const Blob reader = received(snapshot);
  std::memset(writer.data(), 2, writer.size);
  CHECK(holds(snapshot, 1));
  CHECK(holds(reader, 1));

  snapshot = {};
  CHECK(holds(snapshot_of(3), 3));
  pool.reset();
  CHECK(holds(reader, 1));
  CHECK(holds(writer, 2));
}

TEST_CASE_METHOD(SnapshotSender, "a shared snapshot is reused once no process has it mapped") {
  Blob snapshot = snapshot_of(1);
  const char* const first = snapshot.data();
  Blob mapped = received(snapshot);
  snapshot = {};
  CHECK(snapshot_of(2).data() != first);

  std::array<int, 2> ends{};
  REQUIRE(::pipe(ends.data()) == 0);
  const pid_t child = ::fork();
  if (child == 0) {
    ::close(ends[1]);
    char none = 0;
    ::_exit(::read(ends[0], &none, 1) == 0 && *mapped.data() == 1 ? 0 : 1);
  }
  mapped = {};
  const Blob second = snapshot_of(2);
  const Blob third = snapshot_of(3);
  CHECK(second.data() != first);
  CHECK(third.data() != first);

  ::close(ends[0]);
  ::close(ends[1]);
  int status = -1;
  ::waitpid(child, &status, 0);
  CHECK(status == 0);
  CHECK(snapshot_of(4).data() == first);
}

TEST_CASE_METHOD(SnapshotSender, "a snapshot is private where a limit leaves no room to share it") {
  const auto resource = GENERATE(RLIMIT_FSIZE, RLIMIT_NOFILE);
  rlimit limit{};
  REQUIRE(::getrlimit(resource, &limit) == 0);
  const Blob snapshot = [&] {
    const auto restore = c10::make_scope_exit([&] { ::setrlimit(resource, &limit); });
    const rlimit low{7, limit.rlim_max};
    ::setrlimit(resource, &low);
    return snapshot_of(1);
  }();
  CHECK(BufferPool::shared_snapshot_of(snapshot) == nullptr);
  CHECK(holds(snapshot, 1));
}

}  // namespace tensorcall::detail
