#include <fstream>
#include <future>
#include <sys/resource.h>
#include <unistd.h>

#include <tensorcall/autograd/autograd.h>

#include "support/probes.h"
#include "support/sanitized.h"

using namespace tensorcall::test;

namespace memory {

/// There is no memory to copy a full one, and each arrives full.
struct Hoard {
  explicit Hoard(bool full) : is_full(full) {}
  Hoard(Hoard&&) = default;
  Hoard& operator=(Hoard&&) = default;
  Hoard(const Hoard& other) : is_full(other.is_full) {
    if (is_full) {
      throw std::bad_alloc();
    }
  }

  bool is_full;
};

}  // namespace memory

template <>
struct tensorcall::Codec<memory::Hoard> {
  static constexpr std::string_view name = "Hoard";
  static void encode(Writer& /*out*/, const memory::Hoard& /*hoard*/) {}
  static memory::Hoard decode(Reader& /*in*/) { return memory::Hoard(true); }
};

namespace memory {
namespace {

constexpr int64_t kSpareBytes = int64_t{1} << 30U;

/// While this lives, the process can map only so many bytes more.
class Shortage {
 public:
  explicit Shortage(pid_t process = ::getpid(), int64_t spare_bytes = kSpareBytes)
      : process_(process) {
    rlim_t pages = 0;
    if (kSanitized || !(std::ifstream("/proc/" + std::to_string(process) + "/statm") >> pages)) {
      SKIP("an allocation cannot be made to throw here");
    }
    REQUIRE(::prlimit(process, RLIMIT_AS, nullptr, &before_) == 0);
    const rlimit limit{pages * ::sysconf(_SC_PAGESIZE) + spare_bytes, before_.rlim_max};
    REQUIRE(::prlimit(process, RLIMIT_AS, &limit, nullptr) == 0);
  }
  Shortage(const Shortage&) = delete;
  Shortage& operator=(const Shortage&) = delete;
  ~Shortage() { ::prlimit(process_, RLIMIT_AS, &before_, nullptr); }

 private:
  const pid_t process_;
  rlimit before_{};
};

struct Cargo {
  rpc::RRef<Tracked> reference;
  at::Tensor tensor;
};

/// Nothing touches its pages, so it takes addresses and no memory.
at::Tensor too_large_to_copy() {
  return torch::empty({3 * kSpareBytes}, torch::kByte);
}

class Warehouse {
 public:
  Cargo load(const rpc::RRef<Tracked>& reference) const { return {reference, stock_}; }
  int64_t size() const { return stock_.numel(); }

 private:
  at::Tensor stock_ = too_large_to_copy();
};

void unload(const Cargo& /*cargo*/) {}

rpc::Future<Hoard> hoard_later(Gate gate) {
  return pass_later(gate).then([](const rpc::Future<void>& /*opened*/) { return Hoard(true); });
}

at::Tensor untouched(int64_t bytes) {
  return torch::empty({bytes}, torch::kByte);
}

/// It travels as one number, so no buffer is left over that its gradient could take.
at::Tensor repeated_leaf(int64_t bytes) {
  return torch::ones({1}, torch::requires_grad()).expand({bytes / 4});
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&untouched, &repeated_leaf>();
  worker.registry.add<&Warehouse::load, &Warehouse::size, &unload, &hoard_later>()
      .add_constructor<Warehouse>();
}

TEST_CASE("A result that there is no memory to copy is an error, and its references end") {
  LocalCluster workers(2, serve);
  const auto warehouse = workers[0].remote<Warehouse>(SELF_OR_PEER);
  REQUIRE(warehouse.rpc_sync<&Warehouse::size>() > kSpareBytes);
  {
    const auto reference = workers[0].remote<Tracked>(0, 1);
    REQUIRE(reference.rpc_sync<&Tracked::value>() == 1);
    const Shortage shortage;
    CHECK_FAILS(warehouse.rpc_sync<&Warehouse::load>(reference), rpc::RemoteError,
                "cannot send the result", "bad_alloc");
  }
  CHECK(eventually([] { return live_objects() == 0; }));
}

TEST_CASE("A call to oneself that there is no memory to copy throws, and leaves nothing behind") {
  LocalCluster workers(2, serve);
  {
    const Cargo cargo{workers[0].remote<Tracked>(1, 1), too_large_to_copy()};
    REQUIRE(cargo.reference.rpc_sync<&Tracked::value>() == 1);
    const Shortage shortage;
    CHECK_THROWS_AS(workers[0].rpc_async<&unload>({0, 0s}, cargo), std::bad_alloc);
  }
  CHECK(workers[0].stats().pending_calls == 0);
  CHECK(eventually([] { return live_objects() == 0; }));
}

TEST_CASE("A message that its receiver has no memory for fails one call or pass, and no more") {
  constexpr int64_t kBytes = int64_t{200} << 20U;
  ProcessCluster cluster(2, serve);
  const pid_t callee = cluster.process(1).id();
  const auto object = rpc::remote<Tracked>(1, 7);
  // This starts the threads that transfers need.
  rpc::rpc_sync<&unload>(1, Cargo{object, rpc::rpc_sync<&untouched>(1, 5 << 20)});

  SECTION("an argument") {
    const Cargo cargo{rpc::remote<Tracked>(0, 1), untouched(kBytes)};
    const Shortage shortage(callee, kBytes / 2);
    CHECK_FAILS(rpc::rpc_sync<&unload>(1, cargo), rpc::ProtocolError, "worker1", "out of memory");
  }
  SECTION("a reply") {
    const Shortage shortage(::getpid(), kBytes / 2);
    CHECK_FAILS(rpc::rpc_sync<&untouched>(1, kBytes), rpc::ProtocolError, "worker1",
                "out of memory");
  }
  SECTION("a gradient") {
    const rpc::autograd::Context context;
    const at::Tensor loss = rpc::rpc_sync<&repeated_leaf>(1, kBytes).mul(2).sum();
    const Shortage shortage(callee, kBytes / 2);
    CHECK_FAILS(context.backward({loss}), rpc::Error, "worker1", "out of memory");
  }
  CHECK(object.rpc_sync<&Tracked::value>() == 7);
  CHECK(eventually([] { return live_objects() == 0; }));
}

TEST_CASE("A deferred result that cannot be copied is an error") {
  LocalCluster workers(2, serve);
  const Gate gate = Gate::make();
  const auto hoard = workers[0].rpc_async<&hoard_later>({SELF_OR_PEER, kPatience}, gate);
  REQUIRE(reached_here(gate));
  open_gate(gate);
  CHECK_FAILS(hoard.get(), rpc::RemoteError, "cannot copy the result", "bad_alloc");
}

TEST_CASE("An all-gather whose leader cannot make the list fails on every member") {
  LocalCluster workers(2, serve);
  auto leader = std::async(std::launch::async, [&] { workers[0].all_gather(Hoard(false)); });
  CHECK_FAILS(workers[1].all_gather(Hoard(false), {.timeout = kPatience}), rpc::RemoteError,
              "worker0", "bad_alloc");
  CHECK_THROWS_AS(leader.get(), std::bad_alloc);
}

}  // namespace
}  // namespace memory
