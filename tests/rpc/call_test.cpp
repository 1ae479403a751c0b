#include <future>
#include <unistd.h>

#include "support/probes.h"

using namespace tensorcall::test;

namespace calls {
namespace {

at::Tensor scale(at::Tensor x, double k) {
  return x * k;
}
std::string greet(std::string_view name) noexcept {
  return "hello " + std::string(name);
}
int process_id() {
  return ::getpid();
}
int never_registered(int x) {
  return x;
}

std::atomic<int64_t> note = 0;
void leave_note(int64_t value) {
  note = value;
}
int64_t read_note() {
  return note;
}

/// Calls each worker of the route from the one before, and lists those that it ran on.
std::string relay(std::vector<int> route) {
  if (route.empty()) {
    return own_name();
  }
  return own_name() + " " +
         rpc::rpc_sync<&relay>(route[0], std::vector(route.begin() + 1, route.end()));
}

class OutOfFuel : public std::runtime_error {
  using std::runtime_error::runtime_error;
};
void throw_own_type() {
  throw OutOfFuel("the tank is empty");
}
void throw_number() {
  throw 42;
}
at::Tensor multiply(at::Tensor a, at::Tensor b) {
  return a.mm(b);
}
int64_t fail_on(int rank) {
  return rpc::rpc_sync<&fail_with>(rank, "deep down");
}

template <class T>
T larger(T a, T b) {
  return std::max(a, b);
}

constexpr rpc::Function<"calls.offset", int64_t(int64_t)> offset;
constexpr rpc::Function<"calls.offset", int64_t(std::string)> offset_of_text;
constexpr rpc::Function<"calls.larger_text", std::string(std::string, std::string)> larger_text;
constexpr rpc::Function<"calls.sum_elsewhere", int64_t(int64_t)> sum_elsewhere;

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&scale, &greet, &process_id, &leave_note, &read_note, &relay>()
      .add<&throw_own_type, &throw_number, &multiply, &fail_on, &larger<int>, &larger<double>>()
      .add<offset>([rank = worker.rank](int64_t x) { return x + 100 * rank; })
      .add<larger_text>(&larger<std::string>)
      .add<sum_elsewhere>([](int64_t x) { return rpc::rpc_async<&sum>(2, x, 1); });
}

ProcessCluster& group() {
  return shared_cluster(3, serve);
}

TEST_CASE("A call in any form gives what the function gives locally", "[calls][self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  const at::Tensor x = torch::arange(6.0).reshape({2, 3});
  CHECK(call<&scale>(form, to, x, 2.5).equal(scale(x, 2.5)));
  CHECK(call<&sum>(form, to, 40, 2) == 42);
  CHECK(call<&greet>(form, to, "world") == greet("world"));
  CHECK(call<&larger<int>>(form, to, 3, 4) == 4);
  CHECK(call<&larger<double>>(form, to, 0.5, 0.25) == 0.5);

  const int64_t value = rpc::rpc_sync<&read_note>(to) + 1;
  call<&leave_note>(form, to, value);
  CHECK(rpc::rpc_sync<&read_note>(to) == value);
}

TEST_CASE("A named Function runs the body that the callee gave it", "[calls]") {
  group();
  const Form form = ANY_FORM;
  CHECK(call<offset>(form, 1, 5) == 105);
  CHECK(call<offset>(form, 2, 5) == 205);
  CHECK(call<larger_text>(form, 1, "ant", "bee") == "bee");
  CHECK(call<sum_elsewhere>(form, 1, 5) == 6);
}

TEST_CASE("A name, a rank and a WorkerInfo each pick their worker", "[calls]") {
  ProcessCluster& cluster = group();
  const Form form = ANY_FORM;
  for (const rpc::WorkerInfo& worker : rpc::get_workers()) {
    const int id = worker.rank == 0 ? ::getpid() : cluster.process(worker.rank).id();
    CHECK(call<&process_id>(form, worker.name) == id);
    CHECK(call<&process_id>(form, worker.rank) == id);
    CHECK(call<&process_id>(form, worker) == id);
  }
}

TEST_CASE("A target that does not exist is an error", "[calls]") {
  group();
  const Form form = ANY_FORM;
  CHECK_FAILS(call<&own_name>(form, "nobody"), rpc::UsageError, "'nobody'", "worker1");
  CHECK_FAILS(call<&own_name>(form, 3), rpc::UsageError, "rank 3");
  CHECK_FAILS(call<&own_name>(form, -1), rpc::UsageError, "rank -1");
  CHECK_FAILS(call<&own_name>(form, (int64_t{1} << 32) + 1), rpc::UsageError, "rank 4294967297");
  CHECK_FAILS(call<&own_name>(form, rpc::WorkerInfo{"worker1", 2}), rpc::UsageError, "worker1");
  CHECK(all_references_end());
}

TEST_CASE("A handler calls other workers, its caller and itself", "[calls][self_calls]") {
  group();
  CHECK(call<&relay>(ANY_FORM, 1, std::vector{2, 0, 1, 1, 0}) ==
        "worker1 worker2 worker0 worker1 worker1 worker0");
}

TEST_CASE("Calls in flight from many threads each get their own result", "[calls]") {
  constexpr int kThreads = 8;
  constexpr int kCallsEach = 150;
  const rpc::Agent& agent = group().agent();
  const Gate gate = Gate::make();
  constexpr rpc::Duration kUnlimited = 0s;
  std::vector<std::future<std::vector<rpc::Future<int64_t>>>> senders;
  senders.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    senders.push_back(std::async(std::launch::async, [=] {
      std::vector<rpc::Future<int64_t>> futures;
      futures.reserve(kCallsEach);
      for (int i = 0; i < kCallsEach; ++i) {
        futures.push_back(
            rpc::rpc_async<&value_after>({i % 3, kUnlimited}, gate, thread * kCallsEach + i));
      }
      return futures;
    }));
  }
  std::vector<rpc::Future<int64_t>> futures;
  for (auto& sender : senders) {
    std::ranges::move(sender.get(), std::back_inserter(futures));
  }
  CHECK(agent.stats().pending_calls == kThreads * kCallsEach);

  for (const int rank : {2, 0, 1}) {
    rpc::rpc_sync<&open_gate>(rank, gate);
  }
  std::vector<int64_t> expected(futures.size());
  std::iota(expected.begin(), expected.end(), 0);
  CHECK(rpc::wait_all(futures) == expected);
}

TEST_CASE("What a handler throws reaches the caller with its kind, text and worker",
          "[errors][self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  const std::string worker = rpc::get_worker_info(to).name;
  const std::string text = "first line\n\t\"second\" {} %s \xc3\xa9";

  const auto standard = error_of<rpc::RemoteError>([&] { call<&fail_with>(form, to, text); });
  CHECK(standard.type() == "std::out_of_range");
  CHECK(standard.message() == text);
  CHECK(standard.worker() == worker);
  CHECK_THAT(standard, (Mentions{worker, "std::out_of_range", text}));

  const auto own = error_of<rpc::RemoteError>([&] { call<&throw_own_type>(form, to); });
  CHECK(own.type().ends_with("OutOfFuel"));
  CHECK(own.message() == "the tank is empty");

  CHECK_FAILS(call<&multiply>(form, to, torch::ones({2, 3}), torch::ones({2, 3})), rpc::RemoteError,
              "c10::Error", "2x3 and 2x3");
  CHECK_FAILS(call<&throw_number>(form, to), rpc::RemoteError, worker, "not a std::exception");
  CHECK_FAILS(call<&fail_on>(form, to, 2), rpc::RemoteError, worker, "worker2", "deep down");
  CHECK(call<&sum>(form, to, 1, 2) == 3);
}

TEST_CASE("An unknown function or other arguments are an error that says so",
          "[errors][self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  const std::string worker = rpc::get_worker_info(to).name;
  CHECK_FAILS(call<&never_registered>(form, to, 1), rpc::ProtocolError, "calls::never_registered",
              worker, "not registered");
  CHECK_FAILS(call<offset_of_text>(form, to, "5"), rpc::ProtocolError, worker,
              "calls.offset(string) -> i64", "calls.offset(i64) -> i64");
  CHECK(call<&sum>(form, to, 1, 2) == 3);
}

TEST_CASE("Failed calls leave no thread and no pending entry behind", "[leaks]") {
  const rpc::Agent& agent = group().agent();
  const Gate gate = Gate::make();
  const at::Tensor unsendable = torch::empty({2}, torch::kMeta);
  for (int i = 0; i < 100; ++i) {
    const Form form = kForms[i % kForms.size()];
    CHECK_THROWS_AS(call<&fail_with>(form, 1, "again"), rpc::RemoteError);
    CHECK_THROWS_AS(call<&never_registered>(form, 1, i), rpc::ProtocolError);
    CHECK_THROWS_AS(call<&scale>(form, 1, unsendable, 1.0), rpc::UsageError);
    CHECK_THROWS_AS(rpc::rpc_sync<&pass_later>({1, 1ms}, gate), rpc::TimeoutError);
  }
  CHECK(eventually([&] { return agent.stats().pending_calls == 0; }));
  CHECK(eventually([] {
    const rpc::Stats callee = stats_of(1);
    return callee.pending_calls == 0 && callee.live_threads <= callee.num_worker_threads;
  }));
  CHECK(all_references_end());
  rpc::rpc_sync<&open_gate>(1, gate);
  CHECK(rpc::rpc_sync<&sum>(1, 1, 2) == 3);
}

}  // namespace
}  // namespace calls
