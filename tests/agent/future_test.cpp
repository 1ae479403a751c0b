#include <future>

#include <tensorcall/agent/runtime/waiting.h>

#include "support/probes.h"

using namespace tensorcall::test;

namespace futures {
namespace {

using Number = rpc::Future<int64_t>;

int64_t plus_one(const Number& done) {
  return done.get() + 1;
}

/// Uses a bit of everything, and returns 10 * rank + 6.
int64_t use_everything(int rank) {
  const rpc::Promise<int64_t> promise;
  rpc::rpc_async<&sum>(rank, 0, 1).then([promise](const Number& done) {
    promise.set_value(done.get());
  });
  const auto parts = rpc::wait_all(std::vector{promise.get_future(),
                                               rpc::rpc_async<&sum>(rank, 0, 0).then(plus_one),
                                               rpc::remote<&sum>(rank, 0, 1).to_here_async()});
  return parts[0] + parts[1] + parts[2] + rpc::rpc_sync<&sum>(rank, 10 * rank, 1) +
         rpc::remote<Tracked>(rank, 1).rpc_sync<&Tracked::value>() +
         rpc::make_rref(int64_t{1}).to_here();
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&use_everything>();
  worker.options.num_worker_threads = 1;
}

void group() {
  shared_cluster(2, serve);
}

TEST_CASE("A future gives the same value or error at each wait, and is done either way",
          "[futures]") {
  group();
  const Gate gate = Gate::make();
  const Number good = rpc::rpc_async<&value_after>(1, gate, 7);
  const Number bad = rpc::rpc_async<&fail_with>(1, "no");
  const auto text = rpc::rpc_async<&own_name>(1);
  CHECK_FALSE(good.done());
  CHECK_FALSE(good.wait_for(0s));
  CHECK_FALSE(good.wait_for(1ms));
  auto other_waiter = std::async(std::launch::async, [good] { return good.get(); });
  rpc::rpc_sync<&open_gate>(1, gate);
  for (int wait = 0; wait < 3; ++wait) {
    CHECK(good.get() == 7);
    CHECK(text.get() == "worker1");
    CHECK(error_of<rpc::RemoteError>([&] { bad.get(); }).message() == "no");
    CHECK(good.done());
    CHECK(bad.done());
    CHECK(bad.wait_for(0s));
  }
  CHECK(other_waiter.get() == 7);
}

TEST_CASE("Each of many continuations runs once, on success or failure, with its own future",
          "[futures]") {
  group();
  const bool fails = GENERATE(false, true);
  const Gate gate = Gate::make();
  const Number source = rpc::rpc_async<&wait_at>(1, gate).then([fails](const auto&) {
    return fails ? rpc::rpc_async<&fail_with>(1, "no") : rpc::rpc_async<&sum>(1, 0, 1000);
  });
  std::atomic<int> runs = 0;
  std::vector<Number> results;
  std::vector<int64_t> expected;
  for (int64_t i = 0; i < 200; ++i) {
    if (i == 100) {  // Half are attached before it is done, and half after.
      rpc::rpc_sync<&open_gate>(1, gate);
      REQUIRE(source.wait_for(kPatience));
    }
    results.push_back(source.then([i, &runs](const Number& done) {
      ++runs;
      try {
        return done.get() + i;
      } catch (const rpc::RemoteError&) {
        return -i;
      }
    }));
    expected.push_back(fails ? -i : 1000 + i);
  }
  CHECK(rpc::wait_all(results) == expected);
  CHECK(runs == 200);
}

TEST_CASE("A chain of continuations can be longer than a stack would be", "[futures]") {
  constexpr int64_t kLength = 20'000;
  group();
  const rpc::Promise<int64_t> promise;
  Number end = promise.get_future();
  if (const bool on_the_pool = GENERATE(false, true); on_the_pool) {
    end = rpc::rpc_async<&sum>(1, 0, 0).then([end](const Number&) { return end; });
  }
  for (int64_t i = 0; i < kLength; ++i) {
    end = end.then(plus_one);
  }
  promise.set_value(0);
  CHECK(end.get() == kLength);
}

TEST_CASE("A continuation that throws fails only its own future", "[futures]") {
  group();
  const Number source = rpc::rpc_async<&sum>(1, 1, 2);
  const Number failed = source.then([](const Number&) { return fail_with("mine alone"); });
  const Number sibling = source.then(plus_one);
  CHECK_FAILS(failed.get(), std::out_of_range, "mine alone");
  CHECK_FAILS(failed.then(plus_one).get(), std::out_of_range, "mine alone");
  CHECK(failed.then([](const Number& done) { return done.done(); }).get());
  CHECK(source.get() == 3);
  CHECK(sibling.get() == 4);
}

TEST_CASE("Handlers and continuations may use the whole API, even with one thread", "[futures]") {
  group();
  const int to = SELF_OR_PEER;
  CHECK(rpc::rpc_sync<&use_everything>(1, to) == 10 * to + 6);
  CHECK(rpc::rpc_async<&sum>(1, 0, 0)
            .then([to](const Number&) { return use_everything(to); })
            .get() == 10 * to + 6);
  const auto after_timeout =
      rpc::rpc_async<&pass_later>({1, 1ms}, Gate::make()).then([to](const auto&) {
        return use_everything(to);
      });
  CHECK(after_timeout.get() == 10 * to + 6);
}

TEST_CASE("Dropping a future does not cancel its call", "[futures]") {
  group();
  const Gate gate = Gate::make();
  rpc::rpc_async<&open_gate>(1, gate);
  CHECK(rpc::rpc_sync<&value_after>(1, gate, 1) == 1);
}

TEST_CASE("A wait on a set gives the values in order, whatever order they come in", "[futures]") {
  group();
  std::vector<Gate> gates;
  std::vector<Number> calls;
  for (int i = 0; i < 4; ++i) {
    gates.push_back(Gate::make());
    calls.push_back(rpc::rpc_async<&value_after>(1, gates.back(), i));
  }
  auto all = std::async(std::launch::async, [&] { return rpc::wait_all(calls); });
  for (const int i : {2, 3, 0, 1}) {
    rpc::rpc_sync<&open_gate>(1, gates[i]);
    calls[i].get();
  }
  CHECK(all.get() == std::vector<int64_t>{0, 1, 2, 3});
  CHECK(rpc::wait_all(std::vector<Number>{}).empty());
}

TEST_CASE("A wait on a set ends at the first failure, without waiting for the rest", "[futures]") {
  group();
  const rpc::Promise<int64_t> never;
  CHECK_FAILS(rpc::wait_all(std::vector{never.get_future(), rpc::rpc_async<&fail_with>(1, "first"),
                                        never.get_future()}),
              rpc::RemoteError, "first");
}

TEST_CASE("A promise cannot be completed twice", "[futures]") {
  const auto error = std::make_exception_ptr(std::runtime_error("failed"));
  const rpc::Promise<int> kept;
  kept.set_value(1);
  CHECK_FAILS(kept.set_value(2), rpc::UsageError, "already");
  CHECK_FAILS(kept.set_exception(error), rpc::UsageError, "already");
  CHECK(kept.get_future().get() == 1);

  const rpc::Promise<void> failed;
  CHECK_FAILS(failed.set_exception(nullptr), rpc::UsageError, "null");
  failed.set_exception(error);
  CHECK_FAILS(failed.set_value(), rpc::UsageError, "already");
  CHECK_FAILS(failed.get_future().get(), std::runtime_error, "failed");
}

TEST_CASE("A future fails when the last copy of its promise is destroyed unused", "[futures]") {
  std::vector<rpc::Promise<int64_t>> copies(1);
  copies.push_back(copies.front());
  const Number next = copies.front().get_future().then(plus_one);
  copies.pop_back();
  CHECK_FALSE(next.done());
  copies.pop_back();
  CHECK_FAILS(next.get(), rpc::CancelledError, "promise was destroyed");
}

TEST_CASE("Futures and continuations can hold what cannot be copied", "[futures]") {
  const rpc::Promise<std::unique_ptr<int>> promise;
  const auto total = promise.get_future().then(
      [own = std::make_unique<int>(2)](const auto& done) { return *done.get() + *own; });
  promise.set_value(std::make_unique<int>(1));
  CHECK(total.get() == 3);
}

TEST_CASE("An empty future is an error to use", "[futures]") {
  CHECK_FALSE(Number().valid());
  CHECK_FAILS(Number().get(), rpc::UsageError, "Future is empty");
  CHECK_FAILS(Number().then(plus_one), rpc::UsageError, "Future is empty");
}

TEST_CASE("A waiting thread runs the callbacks of what it completes, however deep it is",
          "[futures]") {
  constexpr int kLevels = 40;
  int prompt = 0;
  int level = 0;
  const std::function<void()> descend = [&] {
    const auto has_run = std::make_shared<bool>(false);
    {
      const rpc::detail::Waiting waiting;
      rpc::detail::run_unwound([has_run] { *has_run = true; });
      prompt += *has_run ? 1 : 0;
    }
    if (++level < kLevels) {
      rpc::detail::run_unwound([&] { descend(); });
    }
  };
  descend();
  CHECK(prompt == kLevels);
}

}  // namespace
}  // namespace futures
