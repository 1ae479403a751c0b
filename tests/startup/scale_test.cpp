// Hundreds of workers on one host, as forks of one process.

#include <iostream>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <ATen/ops/full.h>

#include <tensorcall/rpc/rpc.h>

#include "support/expect.h"
#include "support/sanitized.h"
#include "support/support.h"

namespace tensorcall::test {
namespace {

int64_t last_byte_of(const at::Tensor& bytes) {
  return bytes.const_data_ptr<uint8_t>()[bytes.numel() - 1];
}

void call_the_hub(Setup worker) {
  worker.registry.add<&last_byte_of>();
  Agent agent = worker.start();
  const at::Tensor bytes = at::full({256 << 10}, worker.rank % 256, at::kByte);
  expect(agent.rpc_sync<&last_byte_of>(0, bytes) == worker.rank % 256, "the hub got other bytes");
  agent.barrier();
  agent.shutdown();
}

/// The arguments are the world size, the soft and the hard limit on descriptors, and the shortcuts.
int run_hub_and_spokes(const Process::Arguments& arguments) {
  const int size = std::stoi(arguments[0]);
  const rlimit limit{std::stoul(arguments[1]), std::stoul(arguments[2])};
  expect(::setrlimit(RLIMIT_NOFILE, &limit) == 0, "cannot set the limit");
  const FreePort port;
  for (int rank = 0; rank < size; ++rank) {
    if (detail::check_call(::fork(), "fork") == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      try {
        Setup worker(rank, size, port.init_method());
        worker.options.same_host_shortcuts = arguments[3] == "1";
        call_the_hub(worker);
      } catch (const std::exception& error) {
        std::cerr << "rank " + std::to_string(rank) + ": " + error.what() + "\n";
        ::_exit(1);
      }
      ::_exit(0);
    }
  }
  for (int status = 0; ::wait(&status) > 0;) {
    expect(status == 0, "a worker has failed");
  }
  return 0;
}

int start_under_low_limit(const Process::Arguments& /*arguments*/) {
  const rlimit limit{100, 100};
  expect(::setrlimit(RLIMIT_NOFILE, &limit) == 0, "cannot set the limit");
  const auto error =
      error_of<UsageError>([] { Setup(0, 200, FreePort().init_method()).start().shutdown_now(); });
  expect(Mentions({"199 peers", "allows 100", "ulimit -Hn"}).match(error), error.what());
  return 0;
}

}  // namespace

#if TENSORCALL_WITH_TENSORPIPE
TEST_CASE("Hundreds of workers start, call one hub, meet and stop", "[rendezvous][scale]") {
  if (kSanitized) {
    SKIP("a sanitizer's memory would not fit so many");
  }
  SECTION("500 on the defaults, where the soft limit on descriptors has to rise") {
    CHECK(Process(run_hub_and_spokes, {"500", "256", "4096", "1"}).wait() == 0);
  }
  SECTION("200 as between hosts, under a hard limit of 1024") {
    CHECK(Process(run_hub_and_spokes, {"200", "1024", "1024", "0"}).wait() == 0);
  }
}
#endif

TEST_CASE("A hard limit on descriptors that cannot do is an error at start-up", "[rendezvous]") {
  CHECK(Process(start_under_low_limit).wait() == 0);
}

}  // namespace tensorcall::test
