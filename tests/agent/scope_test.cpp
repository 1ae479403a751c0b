#include "support/probes.h"

using namespace tensorcall::test;

namespace scopes {
namespace {

using rpc::detail::current_scope;

/// The call scope as a handler sees it.
struct Seen {
  std::string worker;
  bool grad_enabled;
  bool has_deadline;
  bool operator==(const Seen&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const Seen& seen) {
    return out << seen.worker << " grad " << seen.grad_enabled << " deadline " << seen.has_deadline;
  }
};

Seen look() {
  return {own_name(), at::GradMode::is_enabled(),
          current_scope().deadline != rpc::detail::kNoDeadline};
}
Seen look_through(int rank) {
  return rpc::rpc_sync<&look>(rank);
}

rpc::Future<Seen> look_in_continuation(Gate gate) {
  return pass_later(gate).then([](const auto&) { return look(); });
}

rpc::Future<Seen> look_after_await(Gate gate) {
  co_await pass_later(gate);
  co_await rpc::rpc_async<&own_name>(0);
  co_return look();
}

rpc::Future<std::pair<bool, bool>> await_without_gradients(Gate gate) {
  bool inside = true;
  {
    const at::NoGradGuard no_grad;
    co_await pass_later(gate);
    inside = at::GradMode::is_enabled();
  }
  co_return {inside, at::GradMode::is_enabled()};
}

void switch_gradients_off() {
  at::GradMode::set_enabled(false);
}

double seconds_left() {
  return std::chrono::duration<double>(current_scope().deadline - rpc::detail::Clock::now())
      .count();
}

class Clock {
 public:
  double left() const { return seconds_left(); }
};

/// How long each kind of nested call was given, in whole hours.
std::map<std::string, int64_t> hours_of_nested_calls() {
  const auto hours = [](double seconds) { return std::llround(seconds / 3600); };
  const auto clock = rpc::remote<Clock>(0);
  return {{"rpc_sync", hours(rpc::rpc_sync<&seconds_left>(0))},
          {"method rpc_sync", hours(clock.rpc_sync<&Clock::left>())},
          {"rpc_sync with a timeout", hours(rpc::rpc_sync<&seconds_left>({0, 9h}))},
          {"rpc_async", hours(rpc::rpc_async<&seconds_left>(0).get())},
          {"method rpc_async", hours(clock.rpc_async<&Clock::left>().get())}};
}

void call_until_timeout(Gate never, Gate timed_out) {
  try {
    rpc::rpc_sync<&pass_later>(0, never);
  } catch (const rpc::TimeoutError&) {
    pass_later(timed_out);
  }
}

// With one thread, whatever a handler leaves behind would meet the next.
void serve(Setup& worker) {
  add_probes(worker);
  worker.registry
      .add<&look, &look_through, &look_in_continuation, &look_after_await, &switch_gradients_off>()
      .add<&seconds_left, &Clock::left, &hours_of_nested_calls, &call_until_timeout>()
      .add_constructor<Clock>();
  worker.options.num_worker_threads = 1;
}

TEST_CASE("Grad mode follows a call into its handler and beyond", "[scope]") {
  const LocalCluster workers(3, serve);
  for (const Form form : kForms) {
    for (const bool enabled : {false, true}) {
      const at::AutoGradMode mode(enabled);
      CHECK(call<&look>(form, 1).grad_enabled == enabled);
      CHECK(call<&look_through>(form, 1, 2).grad_enabled == enabled);
    }
  }
}

TEST_CASE("The scope follows a continuation and a co_await, whoever completes the future",
          "[scope][coroutines]") {
  LocalCluster workers(3, serve);
  const Gate gate = Gate::make();
  std::vector<rpc::Future<Seen>> calls;
  std::vector<Seen> expected;
  for (const Seen& scope : {Seen{"worker1", false, true}, Seen{"worker1", true, false},
                            Seen{"worker2", false, false}}) {
    const at::AutoGradMode mode(scope.grad_enabled);
    const rpc::Target target(scope.worker, scope.has_deadline ? 1h : 0h);
    calls.push_back(workers[0].rpc_async<&look_in_continuation>(target, gate));
    calls.push_back(workers[0].rpc_async<&look_after_await>(target, gate));
    expected.insert(expected.end(), 2, scope);
  }
  REQUIRE(reached_here(gate, 6));
  workers[2].rpc_sync<&open_gate>(0, gate);
  CHECK(rpc::wait_all(calls) == expected);
}

TEST_CASE("A guard that is open across a co_await stays with its coroutine",
          "[scope][coroutines]") {
  const Gate gate = Gate::make();
  const auto modes = await_without_gradients(gate);
  CHECK(at::GradMode::is_enabled());
  open_gate(gate);
  CHECK(at::GradMode::is_enabled());
  CHECK(modes.get() == std::pair(false, true));
}

TEST_CASE("No scope stays behind on a pool thread", "[scope]") {
  LocalCluster workers(2, serve);
  workers[0].rpc_sync<&switch_gradients_off>({1, 1h});
  const Seen fresh{"worker1", true, false};
  CHECK(workers[1].rpc_async<&own_name>(0).then([](const auto&) { return look(); }).get() == fresh);
  CHECK(workers[0].rpc_sync<&look>({1, 0s}) == fresh);
}

TEST_CASE("Outside any scope the free functions use the oldest live agent", "[scope]") {
  LocalCluster older(1, [](Setup& worker) { worker.name = "older"; });
  LocalCluster younger(1, serve);
  CHECK(own_name() == "older");
  CHECK(younger[0].rpc_sync<&look_through>(0, 0).worker == "worker0");
  CHECK_FAILS(younger[0].rpc_sync<&look_through>("older", 0), rpc::UsageError,
              "no worker is named");
  older.finish();
  CHECK(own_name() == "worker0");
}

TEST_CASE("Only a nested rpc_sync with no timeout of its own inherits its handler's deadline",
          "[scope]") {
  LocalCluster workers(2, [](Setup& worker) {
    serve(worker);
    worker.options.rpc_timeout = 2h;
  });
  const int64_t outer = GENERATE(0, 1, 5);
  const int64_t inherited = outer == 0 ? 2 : outer;
  CHECK(workers[0].rpc_sync<&hours_of_nested_calls>({1, std::chrono::hours(outer)}) ==
        std::map<std::string, int64_t>{{"rpc_sync", inherited},
                                       {"method rpc_sync", inherited},
                                       {"rpc_sync with a timeout", 9},
                                       {"rpc_async", 2},
                                       {"method rpc_async", 2}});
}

TEST_CASE("A nested call ends when its handler's deadline passes", "[scope]") {
  LocalCluster workers(2, serve);
  const Gate timed_out = Gate::make();
  // A deadline can pass before the handler starts, so it is tried until one does not.
  CHECK(eventually([&] {
    workers[0].rpc_async<&call_until_timeout>({1, 100ms}, Gate::make(), timed_out);
    return eventually([&] { return arrivals(timed_out) != 0; }, 1s);
  }));
}

}  // namespace
}  // namespace scopes
