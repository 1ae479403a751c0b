#include <future>
#include <random>

#include <tensorcall/autograd/autograd.h>

#include "support/probes.h"

using namespace tensorcall::test;

namespace queues {
namespace {

using Numbers = rpc::Queue<int64_t>;

struct Parcel {
  std::string label;
  std::vector<at::Tensor> tensors;
  rpc::RRef<Tracked> object;
};

template <class T>
rpc::Queue<T> make(int64_t capacity) {
  return rpc::Queue<T>(capacity);
}

int64_t pop_one(Numbers queue) {
  return queue.pop();
}

/// Gives up about one call in four, by a timeout or a cancellation at a random moment.
class Impatience {
 public:
  explicit Impatience(int64_t seed) : random_(seed) {}

  Numbers limit(const Numbers& queue) {
    return queue.with_timeout(random_() % 8 == 0 ? moment() : rpc::Duration::zero());
  }
  template <class T>
  T wait(const rpc::Future<T>& call) {
    if (random_() % 8 == 0 && !call.wait_for(moment())) {
      call.cancel();
    }
    return call.get();
  }

 private:
  rpc::Duration moment() { return rpc::Duration(1 + random_() % (1U << (random_() % 11))); }

  std::mt19937_64 random_;
};

/// Returns how many pushes it gave up.
int64_t produce(Numbers queue, int64_t first, int64_t count) {
  Impatience impatience(first);
  int64_t given_up = 0;
  for (int64_t item = first; item < first + count;) {
    try {
      impatience.wait(impatience.limit(queue).push_async(item));
      ++item;
    } catch (const rpc::Error& error) {
      if (rpc::may_have_been_stored(error)) {
        throw;
      }
      ++given_up;
    }
  }
  return given_up;
}

struct Consumed {
  std::vector<int64_t> items;
  int64_t timeouts = 0;
  int64_t cancellations = 0;
};

Consumed consume(Numbers queue, int64_t seed) {
  Impatience impatience(seed);
  for (Consumed consumed;;) {
    try {
      consumed.items.push_back(impatience.wait(impatience.limit(queue).pop_async()));
    } catch (const rpc::TimeoutError&) {
      ++consumed.timeouts;
    } catch (const rpc::CancelledError&) {
      ++consumed.cancellations;
    } catch (const rpc::QueueClosedError&) {
      return consumed;
    }
  }
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&make<int64_t>, &make<Parcel>, &make<at::Tensor>>()
      .add<&pop_one, &produce, &consume>();
}

rpc::QueueStats queue_on(int rank) {
  return stats_of(rank).queues.back();
}

void pass_through_one_queue(int64_t total) {
  constexpr int kEach = 8;
  shared_cluster(3, serve);
  const Numbers queue = rpc::rpc_sync<&make<int64_t>>(1, 4);
  std::vector<rpc::Future<int64_t>> producers;
  std::vector<rpc::Future<Consumed>> consumers;
  for (int i = 0; i < kEach; ++i) {
    const rpc::Target worker{i % 3, rpc::Duration::zero()};
    producers.push_back(rpc::rpc_async<&produce>(worker, queue, i * total / kEach, total / kEach));
    consumers.push_back(rpc::rpc_async<&consume>(worker, queue, -1 - i));
  }
  int64_t pushes_given_up = 0;
  CHECK_NOTHROW(
      std::ranges::for_each(rpc::wait_all(producers), [&](auto n) { pushes_given_up += n; }));
  queue.close();

  Consumed all;
  for (const Consumed& one : rpc::wait_all(consumers)) {
    all.items.insert(all.items.end(), one.items.begin(), one.items.end());
    all.timeouts += one.timeouts;
    all.cancellations += one.cancellations;
  }
  std::ranges::sort(all.items);
  CAPTURE(all.items.size(), pushes_given_up, all.timeouts, all.cancellations);
  CHECK(std::ranges::equal(all.items, std::views::iota(int64_t{0}, total)));
  CHECK(std::min({pushes_given_up, all.timeouts, all.cancellations}) > 0);
}

TEST_CASE("Under timeouts and cancellations, each item arrives exactly once") {
  pass_through_one_queue(2'000);
}

TEST_CASE("8 producers and 8 consumers pass 100,000 items exactly once", "[slow]") {
  pass_through_one_queue(100'000);
}

TEST_CASE("A queue keeps its items in order, and a push waits for room") {
  shared_cluster(3, serve);
  const Numbers queue = rpc::rpc_sync<&make<int64_t>>(1, 2);
  CHECK(queue.owner().name == "worker1");
  std::vector<rpc::Future<void>> pushes;
  pushes.reserve(5);
  for (int64_t item = 0; item < 5; ++item) {
    pushes.push_back(queue.push_async(item));
  }
  pushes[1].get();
  CHECK(queue.size() == 2);
  CHECK(queue_on(1).waiting_pushes == 3);
  CHECK_FALSE(pushes[2].done());
  CHECK(rpc::rpc_sync<&pop_one>(2, queue) == 0);
  CHECK(rpc::rpc_sync<&pop_one>(1, queue) == 1);
  for (int64_t item = 2; item < 5; ++item) {
    CHECK(queue.pop() == item);
  }
  rpc::wait_all(pushes);
  CHECK_FAILS(Numbers(0), rpc::UsageError, "capacity", "0");
  CHECK_FAILS(Numbers().pop(), rpc::UsageError, "Queue is empty");
}

TEST_CASE("A queue's items are values, with their tensors, references and gradients") {
  shared_cluster(3, serve);
  for (const int owner : {0, 1}) {
    const auto queue = rpc::rpc_sync<&make<Parcel>>(owner, 2);
    Parcel parcel{"both", {at::ones({4}), at::ones({1 << 18}), {}}, rpc::remote<Tracked>(2, 7)};
    const auto pushed = queue.push_async(parcel);
    parcel.tensors[0].zero_();
    parcel.tensors[1].zero_();
    queue.push(std::exchange(parcel, {}));
    const Parcel first = queue.pop();
    CHECK(first.label == "both");
    CHECK((first.tensors[0].sum() + first.tensors[1].sum()).item<int>() == 4 + (1 << 18));
    CHECK_FALSE(first.tensors[2].defined());
    CHECK(first.object.rpc_sync<&Tracked::value>() == 7);
  }
  CHECK(all_references_end());

  const auto queue = rpc::rpc_sync<&make<at::Tensor>>(1, 1);
  const at::Tensor x = at::ones({2}).requires_grad_();
  const rpc::autograd::Context context;
  queue.push(x * 3);
  context.backward({queue.pop().sum()});
  CHECK(rpc::autograd::gradient(context.id(), x).equal(at::full({2}, 3.0)));
}

TEST_CASE("A pop that is given up takes nothing, and the order holds") {
  shared_cluster(3, serve);
  const Numbers queue = rpc::rpc_sync<&make<int64_t>>(1, 1000);
  CHECK_FAILS(queue.pop(5ms), rpc::TimeoutError, "Queue::pop on worker1", "no item was taken");
  const auto cancelled = queue.pop_async();
  CHECK(cancelled.cancel());
  CHECK_FAILS(cancelled.get(), rpc::CancelledError, "no item was taken");
  static_cast<void>(queue.pop_async());

  const auto nested = rpc::rpc_async<&pop_one>(2, queue);
  CHECK(eventually([] { return rpc::rpc_sync<&own_stats>(2).pending_calls == 1; }));
  nested.cancel();
  CHECK(eventually([] { return stats_of(2).pending_calls == 0 && queue_on(1).waiting_pops == 0; }));

  // These are given up while their items are on the way.
  for (int64_t item = 0; item < 300; ++item) {
    queue.push(item);
  }
  for (int64_t item = 0; item < 300; ++item) {
    const auto pop = queue.pop_async();
    REQUIRE((pop.cancel() ? queue.pop() : pop.get()) == item);
  }
}

TEST_CASE("A push that fails says whether it may have been stored") {
  ProcessCluster cluster(2, serve);
  const Numbers queue = rpc::rpc_sync<&make<int64_t>>(1, 1);
  queue.push(1, 1us + kPatience);
  const auto full = error_of<rpc::TimeoutError>([&] { queue.push(2, 5ms); });
  CHECK_THAT(full, (Mentions{"Queue::push on worker1", "5 ms", "was not stored"}));
  const auto push = queue.push_async(3);
  CHECK(push.cancel());
  CHECK_FAILS(push.get(), rpc::CancelledError, "was not stored");
  CHECK(queue.pop() == 1);
  CHECK(queue.size() == 0);

  queue.push(4);
  const auto unanswered = queue.push_async(5);
  cluster.kill(1);
  try {
    unanswered.get();
    FAIL("the push has succeeded");
  } catch (const rpc::PeerLostError& error) {
    CHECK(rpc::may_have_been_stored(error));
    CHECK_THAT(error, Mentions{"may have been stored"});
  }
  CHECK_FAILS(queue.pop(), rpc::PeerLostError, "worker1");
}

TEST_CASE("Closing a queue wakes everyone, and its items can still be popped") {
  shared_cluster(3, serve);
  const Numbers empty(1);
  const auto pops = std::vector{empty.pop_async(), empty.pop_async()};
  const auto remote = rpc::rpc_async<&pop_one>(1, empty);
  CHECK(eventually([] { return queue_on(0).waiting_pops == 3; }));
  empty.close();
  CHECK_FAILS(pops[0].get(), rpc::QueueClosedError, "closed and empty");
  CHECK_FAILS(pops[1].get(), rpc::QueueClosedError, "closed and empty");
  CHECK_FAILS(remote.get(), rpc::RemoteError, "closed and empty");

  const Numbers full = rpc::rpc_sync<&make<int64_t>>(1, 1);
  full.push(1);
  const auto waiting = full.push_async(2);
  full.close();
  CHECK_FAILS(waiting.get(), rpc::QueueClosedError, "was not stored");
  CHECK_FAILS(full.push(3), rpc::QueueClosedError, "was not stored");
  CHECK(queue_on(1).closed);
  CHECK(full.pop() == 1);
  CHECK_FAILS(full.pop(), rpc::QueueClosedError, "closed and empty");
}

TEST_CASE("A dead worker's waits leave the queue") {
  ProcessCluster cluster(2, serve);
  const Numbers empty(1);
  const Numbers full(1);
  full.push(0);
  rpc::rpc_async<&pop_one>(1, empty);
  rpc::rpc_async<&produce>(1, full, 1, 1);
  const auto waiting = [&] {
    const auto all = cluster.agent().stats().queues;
    return all[0].waiting_pops + all[1].waiting_pushes;
  };
  CHECK(eventually([&] { return waiting() == 2; }));
  cluster.kill(1);
  CHECK(eventually([&] { return waiting() == 0; }));
  empty.push(7);
  CHECK(empty.pop() == 7);
  CHECK((full.pop() == 0 && full.size() == 0));
}

TEST_CASE("A push that finds its window full is never sent, and pops still are") {
  end_shared_cluster();
  LocalCluster workers(2, [](Setup& worker) { worker.options.limits.max_queued_bytes = 64 << 10; });
  workers[1].publish("texts", workers[1].make_queue<std::string>(1));
  const auto queue = workers[0].lookup<rpc::Queue<std::string>>("texts");
  const std::string large(40 << 10, 'x');
  queue.push("first");
  const std::vector waiting{queue.push_async(large), queue.push_async(large)};
  CHECK_FAILS(queue.push("last", 1ms), rpc::OverloadedError, "for 1 ms");
  CHECK((queue.pop() == "first" && queue.pop() == large && queue.pop() == large));
  rpc::wait_all(waiting);
}

TEST_CASE("An item that is too large for its consumer stays in the queue") {
  end_shared_cluster();
  LocalCluster workers(2, [](Setup& worker) {
    worker.options.limits.max_message_bytes = worker.rank == 0 ? 1 << 20 : 1 << 24;
  });
  const auto queue = workers[1].make_queue<at::Tensor>(1);
  queue.push(at::ones({1 << 20}));
  workers[1].publish("large", queue);
  const auto afar = workers[0].lookup<rpc::Queue<at::Tensor>>("large");
  CHECK_FAILS(afar.pop(), rpc::ProtocolError, "max_message_bytes");
  CHECK(queue.pop().numel() == 1 << 20);
}

}  // namespace
}  // namespace queues
