#include <cstring>
#include <sys/mman.h>

#include <ATen/TensorOperators.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <c10/util/ScopeExit.h>

#include "support/checks.h"
#include "wire/round_trip.h"

namespace tensorcall::test {

// No sanitizer sees libtorch's reads, so the column indices end where the readable memory does.
TEST_CASE("A sparse row that claims more entries than there are is refused unread",
          "[bad_messages]") {
  constexpr int64_t kEntries = 16384;
  constexpr size_t kBytes = kEntries * sizeof(int64_t);
  const at::Tensor row_starts = at::arange(3) * (kEntries / 2);
  const at::Tensor columns = at::arange(kEntries);
  const at::Tensor tensor = at::_sparse_compressed_tensor_unsafe(
      row_starts, columns, at::ones({kEntries}), {2, 4 * kEntries},
      at::TensorOptions(at::kFloat).layout(at::kSparseCsr));
  REQUIRE_FALSE(is_refused<at::Tensor>(encode(tensor)));

  row_starts[1] = 2 * kEntries;
  detail::Message message = encode(tensor);
  void* memory =
      ::mmap(nullptr, 2 * kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const auto unmap = c10::make_scope_exit([&] { ::munmap(memory, 2 * kBytes); });
  REQUIRE(::mprotect(static_cast<char*>(memory) + kBytes, kBytes, PROT_NONE) == 0);
  std::memcpy(memory, columns.const_data_ptr(), kBytes);
  message.blobs.at(0).storage =
      c10::Storage(c10::Storage::use_byte_size_t(), kBytes, c10::DataPtr(memory, c10::kCPU));
  CHECK(is_refused<at::Tensor>(message));
}

}  // namespace tensorcall::test
