// References whose messages are late, repeated or lost.

#include <random>

#include "simulation/simulated_cluster.h"
#include "support/probes.h"

using namespace tensorcall::test;

namespace late_references {
namespace {

using Number = rpc::RRef<int64_t>;
using Object = rpc::RRef<Tracked>;

int64_t fetch_number(Number number) {
  return number.to_here();
}

bool all_confirmed(std::vector<Number> numbers) {
  return std::ranges::all_of(numbers, &Number::confirmed_by_owner);
}

/// Passes the reference along the route. Nobody waits, so each drops it while it is in transit.
rpc::Future<int64_t> hand_on(Object object, std::vector<int> route) {
  if (route.empty()) {
    return object.rpc_async<&Tracked::value>();
  }
  return rpc::rpc_async<&hand_on>(route[0], object, std::vector(route.begin() + 1, route.end()));
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&fetch_number, &all_confirmed, &hand_on>();
}

TEST_CASE("A handler does not start until the owner has confirmed its reference",
          "[reference_counts]") {
  SimulatedCluster workers(3, serve);
  workers.network().pause([](int from, int /*to*/, const Message&) { return from == 1; });
  const Number number = workers[0].remote<&sum>(1, 1, 2);
  const auto confirmed = workers[0].rpc_async<&all_confirmed>(2, std::vector{number});
  CHECK_FALSE(confirmed.wait_for(100ms));
  CHECK_FALSE(number.confirmed_by_owner());
  workers.network().resume();
  CHECK(confirmed.get());
  CHECK(eventually([&] { return number.confirmed_by_owner(); }));
}

TEST_CASE("Counts that are lost, repeated and reordered neither leak a value nor free it early",
          "[lost_messages][reference_counts]") {
  const unsigned seed = GENERATE(1U, 2U, 3U);
  std::atomic<int> dropped = 0;
  SimulatedCluster workers(3, [&](Setup& worker) {
    serve(worker);
    worker.wrap = tamper([&dropped, random = std::mt19937(10 * seed + worker.rank)](
                             int, const Message& message) mutable {
      Fate fate{.delay = std::chrono::microseconds(random() % 4000)};
      if (message.header.service == ServiceId::Notices) {
        fate.copies = std::array{0, 1, 1, 1, 2}[random() % 5];
        dropped += fate.copies == 0 ? 1 : 0;
      }
      return fate;
    });
  });
  std::vector<rpc::Future<int64_t>> ends;
  std::vector<int64_t> expected;
  for (int i = 0; i < 81; ++i) {
    ends.push_back(workers[0].rpc_async<&hand_on>(i / 3 % 3, workers[0].remote<Tracked>(i % 3, i),
                                                  std::vector{i / 9 % 3, i / 27}));
    expected.push_back(i);
  }
  CHECK(rpc::wait_all(ends) == expected);
  CHECK(all_references_end());
  CHECK(dropped > 0);
}

TEST_CASE("If the request of remote is lost or late, its reference reports failed creation",
          "[timeouts]") {
  const bool lost = GENERATE(true, false);
  const rpc::Promise<void> release;
  SimulatedCluster workers(3, [&](Setup& worker) {
    serve(worker);
    if (worker.rank == 0) {
      worker.wrap = tamper([&, first = true](int, const Message&) mutable {
        return std::exchange(first, false)
                   ? Fate{.copies = lost ? 0 : 1, .hold = release.get_future()}
                   : Fate{};
      });
    }
  });
  {
    const Number number = workers[0].remote<&sum>({1, 500ms}, 1, 2);
    // These two may start before the timeout, and then learn of it from the owner.
    const auto early_fetch = number.to_here_async();
    const auto early_forward = workers[0].rpc_async<&fetch_number>(2, number);
    CHECK_FAILS(early_fetch.get(), rpc::TimeoutError, "creation", "worker0");
    CHECK_FAILS(early_forward.get(), rpc::RemoteError, "creation", "timed out");

    release.set_value();
    CHECK_FALSE(number.confirmed_by_owner());
    CHECK_FAILS(number.to_here(), rpc::TimeoutError, "creation", "sum", "worker1");
    CHECK_FAILS(workers[0].rpc_sync<&fetch_number>(2, number), rpc::TimeoutError, "creation", "sum",
                "worker1");
    CHECK(workers[0].remote<&sum>(1, 1, 2).to_here() == 3);
  }
  CHECK(all_references_end());
}

}  // namespace
}  // namespace late_references
