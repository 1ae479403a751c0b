#include "support/probes.h"

using namespace tensorcall::test;

namespace deferred {
namespace {

using Number = rpc::Future<int64_t>;

Number value_later(Gate gate, int64_t value) {
  return pass_later(gate).then([value](const auto&) { return value; });
}
Number sum_elsewhere(int rank, int64_t a) {
  return rpc::rpc_async<&sum>(rank, a, 1);
}
Number fail_later() {
  return rpc::rpc_async<&own_name>(0).then([](const auto&) { return fail_with("in the end"); });
}
Number fail_at_once() {
  throw std::out_of_range("at once");
}
Number break_promise() {
  return rpc::Promise<int64_t>().get_future();
}
Number return_nothing() {
  return {};
}

rpc::Future<std::string> greet_later(Gate gate, const std::string& greeting) {
  co_await pass_later(gate);
  co_return greeting + " from " + co_await rpc::rpc_async<&own_name>(0) + " and " + own_name();
}

rpc::Future<void> await_failure(bool recover) {
  try {
    co_await rpc::rpc_async<&fail_with>(0, "awaited");
  } catch (const rpc::RemoteError&) {
    if (!recover) {
      throw;
    }
  }
}

Number count_by_calls(int rank, int64_t limit) {
  int64_t count = 0;
  while (count < limit) {
    count = co_await rpc::rpc_async<&sum>(rank, count, 1);
  }
  co_return count;
}

/// Answers no trainer until all have sent their gradients.
class BatchServer {
 public:
  explicit BatchServer(int trainers) : trainers_(trainers), weights_(torch::zeros({kSize})) {}

  rpc::Future<at::Tensor> update(const at::Tensor& gradient) {
    const auto result = round_.get_future();
    weights_.add_(gradient);
    if (++received_ % trainers_ == 0) {
      std::exchange(round_, {}).set_value(weights_);
    }
    return result;
  }

  static constexpr int64_t kSize = 200'000;

 private:
  int trainers_;
  int received_ = 0;
  at::Tensor weights_;
  rpc::Promise<at::Tensor> round_;
};

/// The least and greatest weight that came back in each round.
std::vector<std::pair<float, float>> train(rpc::RRef<BatchServer> server, int rounds) {
  std::vector<std::pair<float, float>> seen;
  for (int round = 0; round < rounds; ++round) {
    const at::Tensor weights = server.rpc_sync<&BatchServer::update>(
        torch::ones({BatchServer::kSize}) * (rpc::get_worker_info().rank + 1));
    seen.emplace_back(weights.min().item<float>(), weights.max().item<float>());
  }
  return seen;
}

// With one thread at most, a handler that held it would stop all others.
void serve(Setup& worker) {
  add_probes(worker);
  worker.registry
      .add<&value_later, &sum_elsewhere, &fail_later, &fail_at_once, &break_promise,
           &return_nothing>()
      .add<&greet_later, &await_failure, &count_by_calls, &BatchServer::update, &train>()
      .add_constructor<BatchServer, int>();
  if (worker.rank == 1) {
    worker.options.num_worker_threads = 1;
    worker.options.max_threads = 1;
  }
}

void group() {
  shared_cluster(3, serve);
}

TEST_CASE("A deferred handler frees its thread", "[deferred]") {
  group();
  const Gate gate = Gate::make();
  std::vector<Number> calls;
  std::vector<int64_t> expected;
  for (int i = 0; i < 50; ++i) {
    calls.push_back(i % 2 == 0 ? rpc::rpc_async<&value_later>(1, gate, i)
                               : rpc::remote<&value_later>(1, gate, i).to_here_async());
    expected.push_back(i);
  }
  REQUIRE(reached(1, gate, 50));
  CHECK(std::ranges::none_of(calls, &Number::done));
  rpc::rpc_sync<&open_gate>(1, gate);
  CHECK(rpc::wait_all(calls) == expected);
}

TEST_CASE("The caller of a deferred handler gets its eventual value or error",
          "[deferred][self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  CHECK(call<&sum_elsewhere>(form, to, 2, 41) == 42);
  CHECK(call<&sum_elsewhere>(form, to, to, 41) == 42);
  CHECK_FAILS(call<&fail_later>(form, to), rpc::RemoteError, "std::out_of_range", "in the end");
  CHECK_FAILS(call<&fail_at_once>(form, to), rpc::RemoteError, "std::out_of_range", "at once");
  CHECK_FAILS(call<&break_promise>(form, to), rpc::RemoteError, "promise was destroyed");
  CHECK_FAILS(call<&return_nothing>(form, to), rpc::RemoteError, "Future is empty");
}

TEST_CASE("A server that defers its replies gives all trainers each round's result", "[deferred]") {
  constexpr int kRounds = 20;
  group();
  const auto server = rpc::remote<BatchServer>(1, 3);
  std::vector<std::pair<float, float>> expected;
  for (int round = 1; round <= kRounds; ++round) {
    expected.emplace_back(5 * round, 5 * round);
  }
  for (const auto& seen : rpc::wait_all(std::vector{rpc::rpc_async<&train>(0, server, kRounds),
                                                    rpc::rpc_async<&train>(0, server, kRounds),
                                                    rpc::rpc_async<&train>(2, server, kRounds)})) {
    CHECK(seen == expected);
  }
}

TEST_CASE("A coroutine handler holds no thread while it waits, and keeps its arguments",
          "[coroutines]") {
  group();
  const Gate gate = Gate::make();
  const auto greeting = [](int i) {
    return "a greeting that needs the heap, number " + std::to_string(i);
  };
  std::vector<rpc::Future<std::string>> calls;
  calls.reserve(50);
  for (int i = 0; i < 50; ++i) {
    calls.push_back(rpc::rpc_async<&greet_later>(1, gate, greeting(i)));
  }
  REQUIRE(reached(1, gate, 50));
  rpc::rpc_sync<&open_gate>(1, gate);
  for (int i = 0; i < 50; ++i) {
    CHECK(calls[i].get() == greeting(i) + " from worker0 and worker1");
  }
}

TEST_CASE("A coroutine handler's value or error reaches the caller in any form",
          "[coroutines][self_calls]") {
  group();
  const Form form = ANY_FORM;
  const int to = SELF_OR_PEER;
  CHECK(call<&count_by_calls>(form, to, 2, 20) == 20);
  CHECK_NOTHROW(call<&await_failure>(form, to, true));
  CHECK_FAILS(call<&await_failure>(form, to, false), rpc::RemoteError, "awaited");
}

TEST_CASE("A coroutine that is called directly returns to its caller at the first wait",
          "[coroutines]") {
  group();
  const Gate gate = Gate::make();
  const std::string greeting = "hello";
  const auto result = greet_later(gate, greeting);
  CHECK(arrivals(gate) == 1);
  CHECK_FALSE(result.done());
  open_gate(gate);
  CHECK(result.get() == "hello from worker0 and worker0");
  CHECK(count_by_calls(1, 100).get() == 100);
}

}  // namespace
}  // namespace deferred
