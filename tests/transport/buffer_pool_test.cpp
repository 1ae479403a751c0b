#include <cstring>

#include <catch2/catch_test_macros.hpp>

#include <tensorcall/transport/bulk/buffer_pool.h>

#include "support/patience.h"

namespace tensorcall::detail {

constexpr size_t kMebibyte = size_t{1} << 20U;

TEST_CASE("a buffer is reused for a similar size once its tensor is gone") {
  const auto pool = std::make_shared<BufferPool>(16 * kMebibyte);
  const char* first = pool->allocate(4 * kMebibyte).data();
  CHECK(pool->idle_bytes() == 4 * kMebibyte);
  const Blob reused = pool->allocate(4 * kMebibyte - 100);
  CHECK(reused.data() == first);
  CHECK(pool->idle_bytes() == 0);
  CHECK(pool->allocate(4 * kMebibyte).data() != first);
}

TEST_CASE("the pool keeps no more than its bound") {
  const auto pool = std::make_shared<BufferPool>(3 * kMebibyte);
  {
    const std::vector blobs{pool->allocate(kMebibyte), pool->allocate(kMebibyte),
                            pool->allocate(kMebibyte), pool->allocate(kMebibyte),
                            pool->allocate(8 * kMebibyte)};
  }
  CHECK(pool->idle_bytes() == 3 * kMebibyte);
}

TEST_CASE("idle buffers make way for a large one, and go back to the system within seconds") {
  const auto pool = std::make_shared<BufferPool>(512 * kMebibyte);
  for (const size_t size : {96, 128, 160}) {
    pool->allocate(size * kMebibyte);
  }
  pool->free_stale();
  CHECK(pool->idle_bytes() == 160 * kMebibyte);
  CHECK(test::eventually([&] {
    pool->free_stale();
    return pool->idle_bytes() == 0;
  }));
}

TEST_CASE("a buffer outlives its pool") {
  const Blob blob = std::make_shared<BufferPool>(kMebibyte)->allocate(kMebibyte);
  std::memset(blob.data(), 7, blob.size);
  CHECK(blob.data()[blob.size - 1] == 7);
}

TEST_CASE("a snapshot copies exactly the memory that something else can reach", "[snapshots]") {
  const auto pool = std::make_shared<BufferPool>(0);
  const Blob shared = pool->allocate(kMebibyte);
  std::memset(shared.data(), 1, shared.size);
  std::vector<char> users_own(kMebibyte, 2);
  Message message;
  message.blobs = {shared, pool->allocate(kMebibyte)};
  message.blobs.push_back({c10::Storage(c10::Storage::use_byte_size_t(), kMebibyte,
                                        c10::DataPtr(users_own.data(), c10::kCPU)),
                           0, kMebibyte});
  const char* unshared = message.blobs[1].data();

  pool->snapshot(message);
  shared.data()[0] = users_own[0] = 9;
  CHECK(message.blobs[0].data()[0] == 1);
  CHECK(message.blobs[1].data() == unshared);
  CHECK(message.blobs[2].data()[0] == 2);
}

}  // namespace tensorcall::detail
