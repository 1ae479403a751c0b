// Programs that end with calls in flight.
#include <cstdlib>

#include "support/probes.h"

using namespace tensorcall::test;

namespace exits {
namespace {

constexpr int kOwnCode = 7;

at::Tensor echo(at::Tensor x) {
  return x;
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&echo>();
}

void keep_calling(int rank, int64_t size) {
  rpc::rpc_async<&echo>(rank, torch::ones({size})).then([=](const auto& done) {
    done.get();
    keep_calling(rank, size);
  });
}

int leave_in_mid_call(const Process::Arguments& arguments) {
  const std::string& way = arguments[1];
  try {
    Setup setup(1, 2, arguments[0]);
    serve(setup);
    rpc::Agent agent = setup.start();
    const auto object = rpc::remote<Tracked>(0, 1);
    rpc::rpc_sync<&echo>(0, torch::ones({1'000'000}));
    for (const int64_t size : {1, 1'000'000}) {
      way == "return" ? static_cast<void>(rpc::rpc_async<&echo>(0, torch::ones({size})))
                      : keep_calling(0, size);
    }
    if (way == "exit") {
      // An error in this wait would end the process in another way.
      const Gate gate = Gate::make();
      std::thread([gate] { rpc::rpc_sync<&pass_later>({1, 0s}, gate); }).detach();
      static_cast<void>(reached(1, gate));
      std::exit(kOwnCode);  // NOLINT(concurrency-mt-unsafe): that is what is tested.
    }
    if (way == "unwind") {
      throw std::domain_error("unwinding");
    }
    if (way == "stop twice") {
      agent.shutdown_now();
      agent.shutdown_now();
      agent.shutdown();
    }
  } catch (const std::domain_error&) {  // NOLINT(bugprone-empty-catch)
  }
  return kOwnCode;
}

TEST_CASE("A program that ends with calls in flight has its own exit code", "[stopping]") {
  const std::string way = GENERATE("return", "exit", "unwind", "stop twice");
  CAPTURE(way);
  end_shared_cluster();
  const FreePort port;
  Process other(leave_in_mid_call, {port.init_method(), way});
  Setup setup(0, 2, port.init_method());
  serve(setup);
  rpc::Agent agent = setup.start();
  if (way == "return") {
    CHECK_NOTHROW(agent.shutdown(kPatience));
  } else {
    for (const int64_t size : {1, 1'000'000}) {
      keep_calling(1, size);
    }
    CHECK_FAILS(agent.shutdown(kPatience), rpc::PeerLostError, "worker1");
  }
  CHECK(other.wait() == kOwnCode);
  CHECK_NOTHROW(agent.shutdown());
}

}  // namespace
}  // namespace exits
