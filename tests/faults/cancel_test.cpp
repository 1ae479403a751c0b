#include <atomic>

#include <tensorcall/agent/calls/peer_clocks.h>
#include <tensorcall/rpc/agent_core.h>

#include "support/probes.h"

using namespace tensorcall::test;

namespace cancels {
namespace {

std::atomic<int> noticed = 0;

/// Arrives, and works until it learns that nobody waits for it.
void work_until_cancelled(Gate gate) {
  pass_later(gate);
  if (eventually(rpc::this_call::cancelled)) {
    ++noticed;
  }
  rpc::this_call::throw_if_cancelled();
}

void delegate(int rank, Gate gate) {
  rpc::rpc_sync<&work_until_cancelled>(rank, gate);
}

int64_t microseconds_left() {
  return rpc::this_call::time_left().value_or(-1us).count();
}

std::array<int64_t, 2> nested_time_left(int rank) {
  return {rpc::rpc_sync<&microseconds_left>(rank), rpc::rpc_sync<&microseconds_left>({rank, 0s})};
}

void arrive_with(Gate gate, const at::Tensor& /*load*/) {
  pass_later(gate);
}

class Counter {
 public:
  void hold(Gate gate) { wait_at(gate); }
  void load(const at::Tensor& /*weights*/) { total_ += 100; }
  int64_t add(int64_t value) { return total_ += value; }

 private:
  int64_t total_ = 0;
};

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry
      .add<&work_until_cancelled, &delegate, &microseconds_left, &nested_time_left, &arrive_with,
           &Counter::hold, &Counter::load, &Counter::add>()
      .add_constructor<Counter>();
  worker.options.num_worker_threads = 1;
}

auto holding_large_messages_until(const rpc::Promise<void>& release) {
  return [hold = release.get_future()](Setup& worker) {
    serve(worker);
    worker.wrap = tamper([hold](int, const Message& message) {
      return message.blobs.empty() ? Fate{} : Fate{.hold = hold};
    });
  };
}

TEST_CASE("A cancelled call fails at once, and never starts if it was queued", "[cancellation]") {
  LocalCluster workers(2, serve);
  const int to = SELF_OR_PEER;
  const Gate busy = Gate::make();
  const Gate never = Gate::make();
  const auto running = workers[0].rpc_async<&occupy>(to, busy);
  REQUIRE(reached_here(busy));

  for (const int size : {1, 4'000'000}) {
    const auto queued = workers[0].rpc_async<&arrive_with>(to, never, torch::zeros({size}));
    CHECK(queued.cancel());
    REQUIRE(queued.done());
    CHECK_FAILS(queued.get(), rpc::CancelledError, "arrive_with", "cancelled");
    CHECK_FALSE(queued.cancel());
  }
  // This follows the cancellations, and is acknowledged without the pool.
  const auto after = workers[0].remote<&sum>(to, 1, 2);
  REQUIRE(eventually([&] { return after.confirmed_by_owner(); }));
  open_gate(busy);
  running.get();
  CHECK_FALSE(running.cancel());
  workers[0].rpc_sync<&arrive_with>(to, busy, torch::zeros({4'000'000}));
  workers.finish();
  CHECK(arrivals(never) == 0);
}

TEST_CASE("A cancellation that overtakes its large request still keeps it from starting",
          "[cancellation]") {
  const rpc::Promise<void> release;
  LocalCluster workers(2, holding_large_messages_until(release));
  const Gate never = Gate::make();
  CHECK(workers[0].rpc_async<&arrive_with>(1, never, torch::zeros({1'000'000})).cancel());
  CHECK(workers[0].rpc_sync<&sum>(1, 1, 2) == 3);
  const auto later = workers[0].rpc_async<&arrive_with>(1, Gate::make(), torch::zeros({1'000'000}));
  release.set_value();
  later.get();
  CHECK(arrivals(never) == 0);
}

TEST_CASE("A cancelled method call gives up its turn", "[cancellation]") {
  LocalCluster workers(2, serve);
  const Gate gate = Gate::make();
  const auto counter = workers[0].remote<Counter>(1);
  const auto holding = counter.rpc_async<&Counter::hold>(gate);
  const auto cancelled = counter.rpc_async<&Counter::add>(10);
  const auto kept = counter.rpc_async<&Counter::add>(1);
  CHECK(cancelled.cancel());
  workers[0].rpc_sync<&open_gate>(1, gate);
  CHECK(kept.get() == 1);
}

TEST_CASE("A method call that is cancelled or times out behind a large one never starts",
          "[cancellation]") {
  const rpc::Promise<void> release;
  LocalCluster workers(2, holding_large_messages_until(release));
  const auto counter = workers[0].remote<Counter>(1);
  counter.rpc_async<&Counter::load>(torch::zeros({1'000'000}));
  CHECK(counter.rpc_async<&Counter::add>(10).cancel());
  CHECK_THROWS_AS(counter.with_timeout(200ms).rpc_sync<&Counter::add>(20), rpc::TimeoutError);
  CHECK(workers[0].rpc_sync<&sum>(1, 1, 2) == 3);
  release.set_value();
  CHECK(counter.rpc_sync<&Counter::add>(1) == 101);
}

TEST_CASE("A tensor may be resized while its call, which has timed out, is half sent",
          "[timeouts]") {
  ProcessCluster cluster(2, serve);
  // The allocator gives a block of this size back to the system, so reading it would be a fault.
  const at::Tensor x = torch::zeros({16'000'000});
  rpc::rpc_sync<&arrive_with>(1, Gate::make(), x);
  cluster.process(1).pause();
  const Gate never = Gate::make();
  CHECK_THROWS_AS(rpc::rpc_sync<&arrive_with>({1, 200ms}, never, x), rpc::TimeoutError);
  x.resize_({2 * x.numel()});
  cluster.process(1).resume();
  CHECK(eventually([] { return stats_of(1).peers.at(0).handled.errors == 1; }));
  CHECK_NOTHROW(rpc::rpc_sync<&arrive_with>(1, Gate::make(), torch::zeros({1'000'000})));
  CHECK(rpc::rpc_sync<&arrivals>(1, never) == 0);
}

TEST_CASE("A call whose deadline passed while its callee was paused never starts", "[deadlines]") {
  ProcessCluster cluster(2, serve);
  const Gate never = Gate::make();
  rpc::RRef<Counter> counter;
  if (GENERATE(false, true)) {  // Otherwise the two have yet to exchange anything.
    counter = rpc::remote<Counter>(1);
    REQUIRE(counter.rpc_sync<&Counter::add>(1) == 1);
  }
  cluster.process(1).pause();
  std::vector calls{rpc::rpc_async<&arrive_with>({1, 200ms}, never, at::Tensor()),
                    rpc::rpc_async<&arrive_with>({1, 200ms}, never, torch::zeros({100'000}))};
  if (counter.valid()) {
    calls.push_back(counter.with_timeout(200ms).rpc_async<&Counter::load>(at::Tensor()));
  }
  const auto patient = rpc::rpc_async<&microseconds_left>({1, 1h});
  for (const auto& call : calls) {
    CHECK_THROWS_AS(call.get(), rpc::TimeoutError);
  }
  cluster.process(1).resume();

  CHECK(patient.get() > 0);
  CHECK(eventually([&] {
    const auto handled = stats_of(1).functions;
    return std::ranges::any_of(handled, [](const rpc::FunctionStats& function) {
      return function.name.ends_with("arrive_with") && function.handled.calls == 2;
    });
  }));
  CHECK(rpc::rpc_sync<&arrivals>(1, never) == 0);
  CHECK((!counter.valid() || counter.rpc_sync<&Counter::add>(1) == 2));
}

TEST_CASE("A callee that is wrong about its caller's clock measures it, and times no call out",
          "[deadlines]") {
  using rpc::detail::Clock;
  using rpc::detail::core_of;
  using rpc::detail::PeerClocks;
  using rpc::detail::ServiceId;
  LocalCluster workers(2, serve);
  // A false answer makes worker1 think that the clock of worker0 is decades ahead of its own.
  core_of(workers[0])
      .messenger()
      .send(1, {{.service = ServiceId::Clocks, .kind = 1, .id = uint64_t{1} << 60U}});
  auto& clocks = dynamic_cast<PeerClocks&>(core_of(workers[1]).routes().at(ServiceId::Clocks));
  const auto offset = [&] { return clocks.lateness(0, Clock::time_point(), 0); };
  REQUIRE(eventually([&] { return offset() != 0s; }));

  CHECK(rpc::Duration(workers[0].rpc_sync<&microseconds_left>({1, 1h})) > 59min);
  CHECK(std::chrono::abs(offset()) < kPatience);
}

TEST_CASE("A running handler sees that its call has ended, and so does one that it called",
          "[cancellation]") {
  enum class End : uint8_t { Cancel, Deadline, CallerLost };
  const End end = GENERATE(End::Cancel, End::Deadline, End::CallerLost);
  const bool nested = GENERATE(false, true);
  LocalCluster workers(3, serve);
  noticed = 0;
  const Gate gate = Gate::make();
  // A deadline can pass before the handler starts, so that one is tried until it does not.
  rpc::Future<void> call;
  for (rpc::Duration time = end == End::Deadline ? 100ms : 0ms; arrivals(gate) == 0; time *= 2) {
    call = nested ? workers[0].rpc_async<&delegate>({1, time}, 2, gate)
                  : workers[0].rpc_async<&work_until_cancelled>({1, time}, gate);
    REQUIRE(eventually([&] { return arrivals(gate) != 0 || call.done(); }));
  }
  if (end == End::Cancel) {
    CHECK(noticed == 0);
    CHECK(call.cancel());
  } else if (end == End::CallerLost) {
    workers[0].shutdown_now();
  }
  CHECK(eventually([] { return noticed != 0; }));
  CHECK_THROWS_AS(call.get(), rpc::Error);
}

TEST_CASE("A call that overruns has the same error, whichever side notices first", "[timeouts]") {
  LocalCluster workers(2, serve);
  // On a crowded machine the caller's timer can be the last thing to run.
  const Gate timer = Gate::make();
  workers[0].core()->timers().schedule(rpc::detail::Clock::now(), [timer] { occupy(timer); });
  REQUIRE(reached_here(timer));
  CHECK_FAILS(workers[0].rpc_sync<&work_until_cancelled>({1, 20ms}, Gate::make()),
              rpc::TimeoutError, "timed out after 20 ms");
  open_gate(timer);
}

TEST_CASE("A nested blocking call inherits the deadline, unless it has its own", "[cancellation]") {
  LocalCluster workers(2, serve);
  const auto [inherited, own] = workers[0].rpc_sync<&nested_time_left>({1, 1h}, 0);
  CHECK(rpc::Duration(inherited) > 59min);
  CHECK(rpc::Duration(inherited) <= 1h);
  CHECK(own == -1);
  CHECK_FALSE(rpc::this_call::cancelled());
  CHECK_FALSE(rpc::this_call::time_left());
}

TEST_CASE("Only a call's own future can be cancelled", "[cancellation]") {
  LocalCluster workers(1, serve);
  const Gate gate = Gate::make();
  const auto next = workers[0].rpc_async<&value_after>(0, gate, 1).then([](const auto& done) {
    return done.get() + 1;
  });
  const rpc::Promise<int> promise;
  CHECK_FALSE(next.cancel());
  CHECK_FALSE(promise.get_future().cancel());
  open_gate(gate);
  CHECK(next.get() == 2);
}

}  // namespace
}  // namespace cancels
