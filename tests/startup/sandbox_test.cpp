// Workers in a sandbox that forbids reading another process's memory, as some containers do.

#include <array>
#include <cerrno>
#include <cstddef>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <ATen/ops/arange.h>

#include <tensorcall/rpc/rpc.h>

#include "support/captured_log.h"
#include "support/checks.h"
#include "support/cluster.h"
#include "support/expect.h"

#if TENSORCALL_WITH_TENSORPIPE
namespace tensorcall::test {
namespace {

constexpr int kNoSeccomp = 77;

/// For this thread, and those that it starts.
bool forbid_reading_memory() {
  std::array<sock_filter, 4> rules{{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                    {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, SYS_process_vm_readv},
                                    {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | EPERM},
                                    {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW}}};
  const sock_fprog program{rules.size(), rules.data()};
  return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

at::Tensor pass_back(at::Tensor x) {
  return x;
}

int exchange_in_a_sandbox(const Process::Arguments& /*arguments*/) {
  if (!forbid_reading_memory()) {
    return kNoSeccomp;
  }
  LocalCluster workers(2, [](Setup& worker) {
    worker.registry.add<&pass_back>();
    worker.options.backend = Backend::TensorPipe;
    worker.options.same_host_shortcuts = true;
  });
  // Without the sandbox the first would be read in place, and the second would be copied in halves.
  for (const int64_t size : {100'000, 1'000'000, 100'000}) {
    const at::Tensor x = at::arange(size);
    expect(workers[0].rpc_sync<&pass_back>(1, x).equal(x), "the tensor changed");
  }
  expect(workers[0].stats().traffic.direct_bytes == 0, "memory was read after all");
  workers.finish();
  return 0;
}

}  // namespace

TEST_CASE("Where memory may not be read, large tensors take a socket, and each worker says so once",
          "[fallbacks]") {
  const CapturedLog log;
  const int code = Process(exchange_in_a_sandbox).wait();
  if (code == kNoSeccomp) {
    SKIP("seccomp filters cannot be set here");
  }
  const std::string text = log.text();
  CAPTURE(text);
  CHECK(code == 0);
  CHECK(text.find("so large tensors go over a socket") != std::string::npos);
  for (const char* line :
       {"cannot read the memory of worker0", "cannot read the memory of worker1"}) {
    CHECK(text.find(line) == text.rfind(line));
  }
}

}  // namespace tensorcall::test
#endif
