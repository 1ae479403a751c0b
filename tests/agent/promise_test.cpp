#include <deque>

#include "support/probes.h"

using namespace tensorcall::test;

namespace promises {
namespace {

using Number = rpc::Future<int64_t>;

/// A queue as a user would write it.
class Queue {
 public:
  Number pop() {
    if (items_.empty()) {
      return takers_.emplace_back().get_future();
    }
    const rpc::Promise<int64_t> ready;
    ready.set_value(items_.front());
    items_.pop_front();
    return ready.get_future();
  }
  Number pop_by_coroutine() { co_return co_await pop(); }

  void push(int64_t item) {
    for (; !takers_.empty(); takers_.pop_front()) {
      if (takers_.front().set_value(item)) {
        takers_.pop_front();
        return;
      }
    }
    items_.push_back(item);
  }

  /// Joins the first taker, so that two calls wait for one promise.
  Number peek() const { return takers_.front().get_future(); }

  std::vector<bool> takers_gone() const {
    std::vector<bool> gone;
    std::ranges::transform(takers_, std::back_inserter(gone), &rpc::Promise<int64_t>::cancelled);
    return gone;
  }

 private:
  std::deque<int64_t> items_;
  std::deque<rpc::Promise<int64_t>> takers_;
};

void serve(Setup& worker) {
  worker.registry.add_constructor<Queue>()
      .add<&Queue::pop, &Queue::pop_by_coroutine, &Queue::push, &Queue::peek,
           &Queue::takers_gone>();
}

using Flags = std::vector<bool>;

bool takers_become(const rpc::RRef<Queue>& queue, const Flags& gone) {
  return eventually([&] { return queue.rpc_sync<&Queue::takers_gone>() == gone; });
}

TEST_CASE("A hand-made queue loses no item to callers that have given up", "[promises]") {
  LocalCluster workers(2, serve);
  const auto queue = workers[0].remote<Queue>(SELF_OR_PEER);
  // A deadline can pass before the handler starts, so it is tried until one does not.
  REQUIRE(eventually([&] {
    CHECK_THROWS_AS(queue.with_timeout(50ms).rpc_sync<&Queue::pop>(), rpc::TimeoutError);
    return !queue.rpc_sync<&Queue::takers_gone>().empty();
  }));
  const std::vector cancelled{queue.rpc_async<&Queue::pop>(),
                              queue.rpc_async<&Queue::pop_by_coroutine>()};
  const Number patient = queue.rpc_async<&Queue::pop>();
  REQUIRE(takers_become(queue, {true, false, false, false}));
  std::ranges::for_each(cancelled, &Number::cancel);
  REQUIRE(takers_become(queue, {true, true, true, false}));

  for (int64_t item = 1; item <= 5; ++item) {
    queue.rpc_sync<&Queue::push>(item);
  }
  CHECK(patient.get() == 1);
  for (int64_t item = 2; item <= 5; ++item) {
    CHECK(queue.rpc_sync<&Queue::pop>() == item);
  }
}

TEST_CASE("A promise that several calls wait for is cancelled once the last has gone",
          "[promises]") {
  LocalCluster workers(2, serve);
  const auto queue = workers[0].remote<Queue>(1);
  const Number first = queue.rpc_async<&Queue::pop>();
  const Number second = queue.rpc_async<&Queue::peek>();
  REQUIRE(takers_become(queue, {false}));
  first.cancel();
  CHECK(queue.rpc_sync<&Queue::takers_gone>() == Flags{false});
  second.cancel();
  CHECK(takers_become(queue, {true}));
}

TEST_CASE("A stop destroys an object that holds the promise of an unanswered call", "[promises]") {
  LocalCluster workers(1, serve);
  auto object = std::make_shared<Queue>();
  const std::weak_ptr<Queue> watched = object;
  const auto queue = workers[0].make_rref(std::move(object));
  const Number unanswered = queue.rpc_async<&Queue::pop>();
  REQUIRE(takers_become(queue, {false}));
  unanswered.cancel();
  workers.finish();
  CHECK(watched.use_count() == 1);  // That is the reference above.
}

TEST_CASE("A promise is cancelled by the loss of its caller", "[promises]") {
  const rpc::Promise<void> promise;
  static constexpr rpc::Function<"promises.await", void(Gate)> await;
  LocalCluster workers(2, [&](Setup& worker) {
    worker.registry.add<await>([&](Gate gate) {
      const auto future = promise.get_future();
      pass_later(gate);
      return future;
    });
  });
  const Gate gate = Gate::make();
  workers[0].rpc_async<await>({1, 0s}, gate);
  REQUIRE(reached_here(gate));
  CHECK_FALSE(promise.cancelled());
  workers[0].shutdown_now();
  CHECK(eventually([&] { return promise.cancelled(); }));
  CHECK_FALSE(promise.set_value());
}

TEST_CASE("Outside a call, a promise is cancelled only if its future has been dropped",
          "[promises]") {
  CHECK(rpc::Promise<int>().set_value(1));

  const rpc::Promise<int> kept;
  const auto future = kept.get_future();
  CHECK(kept.set_exception(std::make_exception_ptr(std::out_of_range("no"))));

  const rpc::Promise<int> dropped;
  dropped.get_future();
  CHECK(dropped.cancelled());
  CHECK_FALSE(dropped.set_value(1));
  CHECK(dropped.get_future().get() == 1);
}

}  // namespace
}  // namespace promises
