#include "simulation/simulated_cluster.h"
#include "support/probes.h"

using namespace tensorcall::test;

namespace scripted_turns {
namespace {

using Number = rpc::Future<int64_t>;

/// Has no lock: only its turns keep it right.
class Account {
 public:
  int64_t balance() const { return balance_; }

  rpc::Future<void> add_after_await(Gate gate) {
    co_await pass_later(gate);
    add_slowly();
    co_await rpc::rpc_async<&sum>(0, 0, 0);
    add_slowly();
  }
  rpc::Future<void> add_in_continuations(Gate gate) {
    const auto add = [this](const auto& /*done*/) { add_slowly(); };
    return pass_later(gate).then(add).then(add);
  }
  void double_across_wait(Gate gate) {
    const int64_t before = balance_;
    wait_at(gate);
    balance_ = 2 * before;
  }

  /// Attaches a continuation that is soon ready, and then waits for something else.
  int64_t look_across_call(Gate gate) {
    rpc::rpc_async<&sum>(0, 0, 0).then([this](const auto& /*done*/) { ++balance_; });
    rpc::rpc_sync<&wait_at>(0, gate);
    return balance_;
  }
  int64_t add_by_helpers(Gate gate) {
    add_after_await(gate).get();
    add_in_continuations(gate).get();
    return balance_;
  }

  void prefetch(Gate gate) {
    next_ = pass_later(gate).then([this](const auto& /*opened*/) { return ++balance_; });
  }
  void promise_later(Gate gate) {
    pass_later(gate).then([this](const auto& /*opened*/) { promised_.set_value(++balance_); });
  }
  int64_t await_prefetched(Gate arrived) {
    pass_later(arrived);
    return next_.get();
  }
  int64_t await_promised(Gate arrived) {
    pass_later(arrived);
    return promised_.get_future().get();
  }
  /// The future reaches this method only by way of another call.
  int64_t await_prefetched_by_call(rpc::RRef<Account> self, Gate arrived) {
    return self.rpc_sync<&Account::prefetched>(arrived);
  }
  Number prefetched(Gate arrived) {
    pass_later(arrived);
    return next_;
  }

  /// Waits, in its second stretch, for a call back that its first has caused.
  Number call_back_across_await(rpc::RRef<Account> self, Gate gate, Gate resumed);

  /// Each waits until both have come, and then needs the other's object.
  int64_t pay(rpc::RRef<Account> other, Gate both) const;
  int64_t audit(rpc::RRef<Account> other, Gate both, int way) const;

  /// Calls the other without waiting for it, and waits for something else.
  Number notify(rpc::RRef<Account> other, Gate both, Gate gate) const;

 private:
  void add_slowly() {
    const int64_t before = balance_;
    std::this_thread::sleep_for(200us);
    balance_ = before + 1;
  }

  int64_t balance_ = 0;
  Number next_;
  rpc::Promise<int64_t> promised_;
};

using AccountRef = rpc::RRef<Account>;

int64_t balance_of(AccountRef account) {
  return account.rpc_sync<&Account::balance>();
}
Number balance_later(AccountRef account) {
  co_return co_await account.rpc_async<&Account::balance>();
}
int64_t balance_after(Gate gate, AccountRef account) {
  wait_at(gate);
  return balance_of(account);
}

Number Account::call_back_across_await(AccountRef self, Gate gate, Gate resumed) {
  const Number back = rpc::rpc_async<&balance_after>(0, resumed, self);
  co_await pass_later(gate);
  open_gate(resumed);
  co_return back.get() + balance_;
}

void meet(Gate both) {
  pass_later(both);
  if (!eventually([both] { return arrivals(both) >= 2; })) {
    throw std::logic_error("the other method never came");
  }
}

int64_t Account::pay(AccountRef other, Gate both) const {
  meet(both);
  return balance_of(other);
}

int64_t Account::audit(AccountRef other, Gate both, int way) const {
  meet(both);
  switch (way) {
    case 0:
      return balance_of(other);
    case 1:
      return rpc::rpc_sync<&balance_of>(0, other);
    case 2:
      return rpc::wait_all(std::vector{rpc::rpc_async<&balance_later>(0, other)}).front();
    case 3:
      return other.remote<&Account::balance>().to_here();
    default:
      return other.with_local(&Account::balance);
  }
}

Number Account::notify(AccountRef other, Gate both, Gate gate) const {
  meet(both);
  const Number call = other.rpc_async<&Account::balance>();
  pass_later(gate).get();
  return call;
}

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add_constructor<Account>()
      .add<&Account::balance, &Account::add_after_await, &Account::add_in_continuations,
           &Account::double_across_wait, &Account::prefetch, &Account::promise_later>()
      .add<&Account::await_prefetched, &Account::await_promised, &Account::await_prefetched_by_call,
           &Account::prefetched, &Account::call_back_across_await>()
      .add<&Account::look_across_call, &Account::add_by_helpers>()
      .add<&Account::pay, &Account::audit, &Account::notify, &balance_of, &balance_later,
           &balance_after>();
  worker.options.rpc_timeout = kPatience;
}

TEST_CASE("A method's code after a co_await, or in a continuation, loses no update", "[turns]") {
  SimulatedCluster workers(2, serve);
  const auto account = workers[0].remote<Account>(SELF_OR_PEER);
  const bool by_coroutine = GENERATE(true, false);
  const Gate gate = Gate::make();
  std::vector<rpc::Future<void>> calls(50);
  std::ranges::generate(calls, [&] {
    return by_coroutine ? account.rpc_async<&Account::add_after_await>(gate)
                        : account.rpc_async<&Account::add_in_continuations>(gate);
  });
  REQUIRE(reached_here(gate, 50));
  open_gate(gate);
  rpc::wait_all(calls);
  CHECK(balance_of(account) == 100);
}

TEST_CASE("A coroutine does not go on while another method has the object and waits", "[turns]") {
  SimulatedCluster workers(2, serve);
  const auto account = workers[0].remote<Account>(1);
  const Gate resume = Gate::make();
  const Gate finish = Gate::make();
  const auto adding = account.rpc_async<&Account::add_after_await>(resume);
  account.rpc_async<&Account::double_across_wait>(finish);
  REQUIRE(reached_here(finish));
  open_gate(resume);
  CHECK_FALSE(adding.wait_for(100ms));
  open_gate(finish);
  adding.get();
  CHECK(balance_of(account) == 2);
}

TEST_CASE("Coroutines go on taking turns once the last reference to their object is gone",
          "[turns]") {
  SimulatedCluster workers(1, serve);
  const auto object = std::make_shared<Account>();
  const Gate gate = Gate::make();
  std::vector<rpc::RRef<void>> results(50);
  std::ranges::generate(results, [&, account = workers[0].make_rref(object)] {
    return account.remote<&Account::add_after_await>(gate);
  });
  REQUIRE(reached_here(gate, 50));
  REQUIRE(eventually([&] { return workers[0].stats().owned_rrefs == 50; }));
  open_gate(gate);
  for (const auto& result : results) {
    result.to_here();
  }
  CHECK(object->balance() == 100);
}

TEST_CASE("A method's own continuations enter during its wait only if it may need them",
          "[turns]") {
  SimulatedCluster workers(2, serve);
  const auto account = workers[0].remote<Account>(1);
  const Gate gate = Gate::make();
  const Number seen = account.rpc_async<&Account::look_across_call>(gate);
  REQUIRE(reached_here(gate));
  CHECK_FALSE(seen.wait_for(100ms));
  open_gate(gate);
  CHECK(seen.get() == 0);
  CHECK(eventually([&] { return balance_of(account) == 1; }));
  CHECK(account.rpc_sync<&Account::add_by_helpers>(gate) == 5);
}

TEST_CASE("A method can wait for what an earlier method's continuation makes", "[turns]") {
  SimulatedCluster workers(2, serve);
  const auto account = workers[0].remote<Account>(1);
  const Gate gate = Gate::make();
  const Gate waiting = Gate::make();
  Number result;
  SECTION("its future") {
    account.rpc_sync<&Account::prefetch>(gate);
    result = account.rpc_async<&Account::await_prefetched>(waiting);
  }
  SECTION("a promise that it keeps") {
    account.rpc_sync<&Account::promise_later>(gate);
    result = account.rpc_async<&Account::await_promised>(waiting);
  }
  SECTION("its future, through a call") {
    account.rpc_sync<&Account::prefetch>(gate);
    result = account.rpc_async<&Account::await_prefetched_by_call>(account, waiting);
  }
  REQUIRE(reached_here(waiting));
  open_gate(gate);
  CHECK(result.get() == 1);
}

TEST_CASE("A coroutine that waits lets in the calls that its earlier stretches caused", "[turns]") {
  SimulatedCluster workers(2, serve);
  const auto account = workers[0].remote<Account>(1);
  const Gate gate = Gate::make();
  const auto result =
      account.rpc_async<&Account::call_back_across_await>(account, gate, Gate::make());
  REQUIRE(reached_here(gate));
  open_gate(gate);
  CHECK(result.get() == 0);
}

TEST_CASE("A continuation that has yet to run does not keep its object alive", "[turns]") {
  SimulatedCluster workers(2, serve);
  const Gate gate = Gate::make();
  std::weak_ptr<Tracked> alive;
  {
    auto object = std::make_shared<Tracked>(2);
    alive = object;
    workers[0].make_rref(std::move(object)).with_local([&](Tracked& /*inside*/) {
      pass_later(gate).then([](const auto& /*opened*/) {});
    });
  }
  CHECK(eventually([&] { return alive.expired(); }));
  open_gate(gate);
}

TEST_CASE("Of two methods that wait for each other's objects, one fails soon and names both",
          "[turns]") {
  SimulatedCluster workers(3, serve);
  const int way = GENERATE(0, 1, 2, 3, 4);
  CAPTURE(way);
  const auto first = workers[0].remote<Account>(1);
  const auto second = workers[0].remote<Account>(way == 4 ? 1 : 2);
  const Gate both = Gate::make();
  std::vector<std::string> errors;
  for (const Number& call : {first.rpc_async<&Account::pay>(second, both),
                             second.rpc_async<&Account::audit>(first, both, way)}) {
    try {
      call.get();
    } catch (const rpc::Error& error) {
      errors.emplace_back(error.what());
    }
  }
  REQUIRE(errors.size() == 1);
  CHECK_THAT(std::runtime_error(errors.front()),
             (Mentions{"deadlock", "Account::pay on worker1", "Account::audit on worker"}));
  CHECK(balance_of(first) + balance_of(second) == 0);
}

TEST_CASE("Methods that call each other's objects and wait for something else are no deadlock",
          "[turns]") {
  SimulatedCluster workers(2, serve);
  const auto first = workers[0].remote<Account>(0);
  const auto second = workers[0].remote<Account>(1);
  const Gate both = Gate::make();
  const Gate gate = Gate::make();
  const std::vector calls{first.rpc_async<&Account::notify>(second, both, gate),
                          second.rpc_async<&Account::notify>(first, both, gate)};
  REQUIRE(reached_here(gate, 2));
  CHECK_FALSE(calls.front().wait_for(1s));  // Both have looked for a cycle twice by now.
  open_gate(gate);
  CHECK(rpc::wait_all(calls) == std::vector<int64_t>{0, 0});
}

}  // namespace
}  // namespace scripted_turns
