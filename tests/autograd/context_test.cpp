#include <atomic>
#include <future>
#include <set>

#include <tensorcall/autograd/contexts.h>
#include <tensorcall/rpc/agent_core.h>

#include "autograd/workers.h"

namespace tensorcall::test {
namespace {

Future<Tensor> gradient_in_own_context(Tensor x) {
  const Context context;
  const Tensor first = co_await rpc_async<&weigh>(1, x);
  const Tensor second = co_await rpc_async<&weigh>(2, first);
  context.backward({second.sum()});
  co_return autograd::gradient(context.id(), x);
}

}  // namespace

TEST_CASE("Context ids are unique across the group", "[contexts]") {
  four_workers();
  std::set<ContextId> ids;
  for (int i = 0; i < 100; ++i) {
    ids.insert(rpc_sync<&open_and_close>(i % 4));
  }
  CHECK(ids.size() == 100);
}

TEST_CASE("A thread has one context at a time", "[contexts]") {
  four_workers();
  CHECK_FALSE(autograd::current_context());
  {
    const Context context;
    CHECK_FAILS(Context(), UsageError, "already in");
    CHECK_FAILS(rpc_sync<&open_and_close>(1), RemoteError, "already in");
    CHECK(autograd::current_context() == context.id());
    CHECK(std::async(std::launch::async, open_and_close).get() != context.id());
  }
  CHECK_FALSE(autograd::current_context());
  CHECK_FALSE(rpc_sync<&observe>(1, leaf({1})).context);
}

TEST_CASE("A context may close on another thread", "[contexts]") {
  four_workers();
  const Context mine;
  const auto open_two = [] {
    auto first = std::make_unique<Context>();
    std::async(std::launch::async, [&] { first.reset(); }).get();
    return std::make_unique<Context>();
  };
  auto second = std::async(std::launch::async, open_two).get();
  const ContextId id = second->id();
  second.reset();
  CHECK_FAILS(autograd::gradients(id), UsageError, "not open");
  CHECK(autograd::current_context() == mine.id());
}

TEST_CASE("Coroutines each keep a context of their own", "[contexts]") {
  four_workers();
  const Tensor x = leaf({1, 1});
  std::vector<Future<Tensor>> runs(20);
  std::ranges::generate(runs, [&] { return gradient_in_own_context(x); });
  CHECK_FALSE(autograd::current_context());
  for (const Tensor& result : wait_all(runs)) {
    CHECK(same(result, values({4, 9})));
  }
}

TEST_CASE("Any call makes its context known to the callee", "[backward]") {
  four_workers();
  const Context context;
  const torch::NoGradGuard no_grad;
  CHECK_FALSE(weight_gradient(context.id()).defined());
  CHECK_FALSE(rpc_sync<&weight_gradient>(3, context.id()).defined());
}

TEST_CASE("A context closes here at once, and soon wherever it reached", "[contexts]") {
  four_workers();
  const bool fails = GENERATE(false, true);
  ContextId id = 0;
  try {
    const Context context;
    id = context.id();
    const Tensor y = rpc_sync<&relay>(1, leaf({1, 1}), std::vector{2, 3});
    context.backward({(fails ? rpc_sync<&booby_trap>(2, y) : y).sum()});
    CHECK_FALSE(fails);
  } catch (const RemoteError&) {
    CHECK(fails);
  }
  CHECK_FAILS(autograd::gradients(id), UsageError, "not open on worker0");
  CHECK_FAILS(autograd::Scope(id), UsageError, "not open on worker0");
  for (int worker = 0; worker < 4; ++worker) {
    CHECK(eventually([&] { return rpc_sync<&count_contexts>(worker) == 0; }));
    CHECK_FAILS(rpc_sync<&count_gradients>(worker, id), RemoteError, "not open");
  }
}

TEST_CASE("Closing a context frees its graph and its gradients", "[contexts]") {
  four_workers();
  const Tensor x = leaf({1, 1});
  Tensor kept;
  {
    const Context context;
    rpc_sync<&weigh>(0, x);
    context.backward({rpc_sync<&weigh>(1, x).sum()}, true);
    kept = autograd::gradient(context.id(), x);
  }
  CHECK(eventually([&] { return x.use_count() == 1 && kept.use_count() == 1; }));
}

TEST_CASE("A release that overtakes a call does not let it open the context again", "[contexts]") {
  const Promise<void> released;
  LocalCluster workers(2, [&](Setup& worker) {
    serve_autograd(worker);
    worker.wrap = tamper([hold = released.get_future()](int, const Message& message) {
      return message.header.service == ServiceId::Server ? Fate{.hold = hold} : Fate{};
    });
  });
  Future<Tensor> late;
  {
    const Context context(workers[0]);
    late = rpc_async<&weigh>(1, leaf({5, 7}));
  }
  // The release has been acknowledged once nothing but the call is outstanding.
  REQUIRE(eventually(
      [&] { return detail::core_of(workers[0]).routes().at(ServiceId::Notices).idle(); }));
  released.set_value();
  CHECK(same(late.get(), values({10, 21})));
  CHECK(workers[1].stats().autograd_contexts == 0);
}

TEST_CASE("Work that outlives its context finishes, and leaves nothing behind", "[contexts]") {
  LocalCluster workers(3, serve_autograd);
  const Gate gate = Gate::make();
  Future<Tensor> late;
  {
    const Context context(workers[0]);
    late = rpc_async<&relay_late>(1, gate, leaf({1, 1}), std::vector{2, 0});
    REQUIRE(reached_here(gate));
  }
  const bool release_comes_first = GENERATE(false, true);
  REQUIRE((!release_comes_first || no_contexts_left(workers)));
  open_gate(gate);
  CHECK(same(late.get(), values({8, 27})));
  CHECK(workers[0].stats().autograd_contexts == 0);
  CHECK(no_contexts_left(workers));
}

TEST_CASE("The bytes that close many open contexts grow with their number, and no faster",
          "[contexts]") {
  const auto bytes_to_close = [](size_t count) {
    std::atomic<size_t> bytes = 0;
    LocalCluster workers(2, [&](Setup& worker) {
      serve_autograd(worker);
      // A notice that is sent again has the same id, and is counted once.
      worker.wrap = tamper([&, seen = std::set<uint64_t>{0}](int, const Message& message) mutable {
        if (message.header.service == ServiceId::Notices && seen.insert(message.header.id).second) {
          bytes += message.body.size();
        }
        return Fate{};
      });
    });
    auto& contexts = workers[0].core()->contexts();
    std::vector<ContextId> ids(count);
    for (ContextId& id : ids) {
      id = contexts.open();
      const autograd::Scope scope(workers[0], id);
      rpc_sync<&hook_runs>(1);
    }
    REQUIRE(workers[1].stats().autograd_contexts == count);
    for (const ContextId id : ids) {
      contexts.close(id);
    }
    REQUIRE(no_contexts_left(workers));
    return bytes.load();
  };
  CHECK(bytes_to_close(1000) <= 11 * bytes_to_close(100));
}

TEST_CASE("A context may outlive its agent", "[contexts]") {
  LocalCluster workers(1, serve_autograd);
  {
    const Context context(workers[0]);
    const Tensor loss = rpc_sync<&weigh>(0, leaf({1, 1})).sum();
    workers[0].shutdown_now();
    CHECK_FAILS(context.backward({loss}), UsageError, "stopped");
    CHECK(workers[0].stats().autograd_contexts == 0);
  }
  CHECK_FAILS(Context(workers[0]), UsageError, "stopped");
}

}  // namespace tensorcall::test
