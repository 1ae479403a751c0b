#include <atomic>
#include <numeric>

#include <c10/util/ScopeExit.h>

#include <tensorcall/autograd/autograd.h>

#include "support/probes.h"

using namespace tensorcall::test;

namespace streams {
namespace {

/// The reader has two batches, and the producer a third. Each has up to 256 values.
constexpr int64_t kMostAhead = 3 * 256 + 2;

std::atomic<int64_t> values_made = 0;

int64_t made() {
  return values_made;
}

rpc::Stream<int64_t> count(int64_t end) {
  const Tracked local(0);
  values_made = 0;
  for (int64_t i = 0; i < end; ++i) {
    ++values_made;
    co_yield i;
  }
}

rpc::Stream<int64_t> fail_after(int64_t end) {
  for (const int64_t value : count(end)) {
    co_yield value;
  }
  throw std::out_of_range("the well is dry");
}

rpc::Stream<std::string> words_after(const std::string& word, Gate gate) {
  const Tracked local(0);
  co_yield word + "1";
  co_await pass_later(gate);
  co_yield word + "2";
}

/// Yields one tensor again and again, and changes it in between.
rpc::Stream<at::Tensor> refill(std::vector<int64_t> sizes) {
  values_made = 0;
  const at::Tensor buffer = at::zeros({*std::ranges::max_element(sizes)}, at::kByte);
  for (const int64_t size : sizes) {
    co_yield buffer.add_(1).narrow(0, 0, size);
    ++values_made;
  }
}

rpc::Stream<at::Tensor> powers(at::Tensor x, int64_t end) {
  at::Tensor power = x.clone();
  for (int64_t i = 0; i < end; ++i) {
    co_yield power;
    power = power * x;
  }
}

rpc::Stream<bool> grad_modes(int64_t end) {
  co_yield c10::GradMode::is_enabled();
  const c10::NoGradGuard no_grad;
  for (int64_t i = 1; i < end; ++i) {
    co_yield c10::GradMode::is_enabled();
  }
}

rpc::Stream<rpc::RRef<Tracked>> objects(int64_t end) {
  for (int64_t i = 0; i < end; ++i) {
    co_yield rpc::make_rref(std::make_shared<Tracked>(i));
  }
}

rpc::Stream<at::Tensor> end_on_meta(int64_t good) {
  for (int64_t i = 0; i < good; ++i) {
    co_yield at::ones({1});
  }
  co_yield at::empty({1}, at::kMeta);
}

/// Its local makes a call when it is destroyed.
rpc::Stream<int64_t> say_goodbye(Gate started, Gate ended, bool waits) {
  const auto goodbye = c10::make_scope_exit([&] { rpc::rpc_sync<&open_gate>(0, ended); });
  const auto never = pass_later(started);
  if (waits) {
    co_await never;
  }
  static_cast<void>(eventually(&rpc::this_call::cancelled));
  for (;;) {
    co_yield 0;
  }
}

rpc::Stream<int64_t> relay(int next, int64_t end) {
  return rpc::rpc_stream<&fail_after>(next, end);
}

rpc::Stream<int64_t> drain(rpc::Queue<int64_t> queue) {
  for (;;) {
    co_yield co_await queue.pop_async();
  }
}

rpc::Stream<int64_t> until_cancelled(Gate gate) {
  const Tracked local(0);
  pass_later(gate);
  static_cast<void>(eventually(&rpc::this_call::cancelled, 2 * kPatience));
  co_yield 1;
}

rpc::Future<int64_t> add_up(int source, int64_t end) {
  int64_t total = 0;
  auto stream = rpc::rpc_stream<&count>(source, end);
  while (const auto value = co_await stream.next()) {
    total += *value;
  }
  co_return total;
}

void hold_a_stream(int source, Gate gate) {
  static auto stream = rpc::rpc_stream<&words_after>(source, "held", gate);
  stream.next().get();
}

/// It has no lock, so only its turns keep it right.
class Ticker {
 public:
  rpc::Stream<int64_t> ticks() {
    for (;;) {
      co_yield bump();
    }
  }
  rpc::Stream<int64_t> ticks_after(Gate gate) {
    co_await pass_later(gate);
    co_yield bump();
  }
  int64_t bump() {
    if (++inside_ != 1) {
      throw std::logic_error("two methods are running at once");
    }
    std::this_thread::yield();
    --inside_;
    return ++total_;
  }
  int64_t first_own_tick(rpc::RRef<Ticker> self) const {
    return *self.rpc_stream<&Ticker::ticks>().begin() + life_.value();
  }

 private:
  Tracked life_{0};
  std::atomic<int> inside_ = 0;
  int64_t total_ = 0;
};

constexpr rpc::Function<"named.stream", rpc::Stream<std::unique_ptr<int>>(int)> kBoxes;

void serve(Setup& worker) {
  add_probes(worker);
  worker.registry.add<&made, &count, &fail_after, &words_after, &refill, &powers, &grad_modes>()
      .add<&objects, &relay, &drain, &until_cancelled, &add_up, &hold_a_stream>()
      .add<&end_on_meta, &say_goodbye>()
      .add_constructor<Ticker>()
      .add<&Ticker::ticks, &Ticker::ticks_after, &Ticker::bump, &Ticker::first_own_tick>()
      .add<kBoxes>([](int value) -> rpc::Stream<std::unique_ptr<int>> {
        co_yield std::make_unique<int>(value);
      });
  worker.options.limits.max_message_bytes = uint64_t{8} << 20U;
}

std::vector<int64_t> range(int64_t end) {
  std::vector<int64_t> values(end);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

template <class T>
void read_into(std::vector<T>& values, rpc::Stream<T> stream) {
  for (T& value : stream) {
    values.push_back(std::move(value));
  }
}

template <class T>
std::vector<T> all_of(rpc::Stream<T> stream) {
  std::vector<T> values;
  read_into(values, std::move(stream));
  return values;
}

bool is_cleaned_up(int rank) {
  return eventually(
      [&] { return rpc::rpc_sync<&live_objects>(rank) == 0 && stats_of(rank).open_streams == 0; });
}

TEST_CASE("A stream gives its values in order, and then its end for good") {
  shared_cluster(3, serve);
  for (const int64_t end : {0, 1, 256, 257, 5000}) {
    CHECK(all_of(rpc::rpc_stream<&count>(1, end)) == range(end));
  }
  CHECK(all_of(rpc::rpc_stream<&count>(0, 600)) == range(600));
  CHECK(all_of(count(3)) == range(3));
  CHECK(rpc::rpc_sync<&add_up>(1, 2, 1000) == 999 * 1000 / 2);
  CHECK(*all_of(rpc::rpc_stream<kBoxes>(1, 7)).at(0) == 7);

  auto stream = rpc::rpc_stream<&count>(1, 1);
  CHECK(stream.next().get() == 0);
  CHECK_FALSE(stream.next().get());
  CHECK(is_cleaned_up(1));
  CHECK_FALSE(stream.next().get());
  CHECK_FAILS(rpc::Stream<int>().next(), rpc::UsageError, "empty");
}

TEST_CASE("A value comes as soon as it is made, and arguments outlive a wait") {
  shared_cluster(3, serve);
  const Gate gate = Gate::make();
  auto stream = rpc::rpc_stream<&words_after>(1, std::string(100, 'w'), gate);
  CHECK(stream.next().get() == std::string(100, 'w') + "1");
  const auto second = stream.next();
  CHECK_FAILS(stream.next(), rpc::UsageError, "one value at a time");
  rpc::rpc_sync<&open_gate>(1, gate);
  CHECK(second.get() == std::string(100, 'w') + "2");
}

TEST_CASE("A stream's exception arrives after the values before it") {
  shared_cluster(3, serve);
  for (const int64_t end : {0, 3, 1000}) {
    std::vector<int64_t> direct;
    CHECK_FAILS(read_into(direct, rpc::rpc_stream<&fail_after>(1, end)), rpc::RemoteError,
                "streams::fail_after on worker1", "std::out_of_range: the well is dry");
    CHECK(direct == range(end));
    std::vector<int64_t> relayed;
    CHECK_FAILS(read_into(relayed, rpc::rpc_stream<&relay>(1, 2, end)), rpc::RemoteError, "is dry");
    CHECK(relayed == range(end));
  }
  constexpr rpc::Function<"missing", rpc::Stream<int>()> kMissing;
  CHECK_FAILS(all_of(rpc::rpc_stream<kMissing>(1)), rpc::ProtocolError, "not registered");

  std::vector<at::Tensor> fitting;
  CHECK_FAILS(read_into(fitting, rpc::rpc_stream<&refill>(1, std::vector<int64_t>{1, 2, 9 << 20})),
              rpc::Error, "max_message_bytes");
  CHECK(fitting.size() == 2);
  CHECK_FAILS(read_into(fitting, rpc::rpc_stream<&end_on_meta>(1, 100)), rpc::Error, "meta");
  CHECK(fitting.size() == 102);
}

TEST_CASE("A slow reader holds the producer back, and holds no thread") {
  shared_cluster(3, serve);
  const auto is_idle = [] {
    return stats_of(1).busy_threads == 1 && stats_of(1).queued_tasks == 0;
  };
  auto stream = rpc::rpc_stream<&count>(1, 1'000'000);
  for (int64_t read = 0; read < 2000; read += 500) {
    CHECK(stream.next().get() == read);
    CHECK(eventually(is_idle));
    CHECK(rpc::rpc_sync<&made>(1) <= read + kMostAhead);
    for (int i = 1; i < 500; ++i) {
      stream.next().get();
    }
  }
  CHECK(stats_of(1).open_streams == 1);
  stream = {};
  CHECK(is_cleaned_up(1));

  auto large = rpc::rpc_stream<&refill>(1, std::vector<int64_t>(50, 2 << 20));
  large.next().get();
  CHECK(eventually(is_idle));
  CHECK(rpc::rpc_sync<&made>(1) <= 4);
}

TEST_CASE("Each value is what it was when it was yielded") {
  shared_cluster(3, serve);
  const std::vector<int64_t> sizes{4, 1 << 20, 4, 1 << 17, 1 << 17, 0, 4};
  for (const int rank : {0, 1}) {
    const auto values = all_of(rpc::rpc_stream<&refill>(rank, sizes));
    REQUIRE(values.size() == sizes.size());
    for (size_t i = 0; i < sizes.size(); ++i) {
      CHECK(values[i].equal(at::full({sizes[i]}, static_cast<int>(i) + 1, at::kByte)));
    }
  }
  int64_t expected = 0;
  for (const auto& object : rpc::rpc_stream<&objects>(1, 300)) {
    CHECK(object.rpc_sync<&Tracked::value>() == expected++);
  }
  CHECK(is_cleaned_up(1));
}

TEST_CASE("Dropping a stream runs its destructors, wherever its code is") {
  shared_cluster(3, serve);
  const Gate gate = Gate::make();
  SECTION("before it starts") {
    rpc::rpc_stream<&count>(1, 1'000'000);
  }
  SECTION("in a wait that never ends") {
    auto stream = rpc::rpc_stream<&words_after>(1, "w", gate);
    stream.next().get();
    const auto pending = stream.next();
    CHECK(reached(1, gate));
    stream = {};
    CHECK_FAILS(pending.get(), rpc::CancelledError, "dropped");
  }
  SECTION("in a loop that asks") {
    const auto stream = rpc::rpc_stream<&until_cancelled>(1, gate);
    CHECK(reached(1, gate));
  }
  SECTION("with calls to make") {
    const Gate ended = Gate::make();
    auto stream = rpc::rpc_stream<&say_goodbye>(1, gate, ended, GENERATE(false, true));
    CHECK(reached(1, gate));
    stream = {};
    CHECK(pass_later(ended).wait_for(kPatience));
  }
  SECTION("in a pop, which then takes nothing") {
    const rpc::Queue<int64_t> queue(4);
    const auto waiting = [] { return rpc::current_agent().stats().queues.back().waiting_pops; };
    auto stream = rpc::rpc_stream<&drain>(1, queue);
    CHECK(eventually([&] { return waiting() == 1; }));
    stream = {};
    CHECK(eventually([&] { return waiting() == 0; }));
    queue.push(5);
    CHECK(queue.pop() == 5);
  }
  CHECK(is_cleaned_up(1));
  CHECK(all_references_end());
}

TEST_CASE("The timeout applies to each value") {
  shared_cluster(3, serve);
  auto stream = rpc::rpc_stream<&words_after>({1, 1s}, "w", Gate::make());
  std::vector<std::string> words;
  CHECK_FAILS(read_into(words, std::move(stream)), rpc::TimeoutError, "words_after", "1 s");
  CHECK(words.size() <= 1);
  CHECK(is_cleaned_up(1));
}

TEST_CASE("Gradients flow through a stream's values, and modes stay with its code") {
  shared_cluster(3, serve);
  const at::Tensor x = at::full({2}, 2.0).requires_grad_();
  const rpc::autograd::Context context;
  const auto values = all_of(rpc::rpc_stream<&powers>(1, x, 3));
  context.backward({(values[0] + values[2]).sum()});
  CHECK(rpc::autograd::gradient(context.id(), x).equal(at::full({2}, 1.0 + 3 * 4)));

  std::vector<bool> expected(600, false);
  expected[0] = true;
  std::vector<bool> seen;
  for (const bool mode : rpc::rpc_stream<&grad_modes>(1, 600)) {
    seen.push_back(mode);
  }
  CHECK(seen == expected);
  auto local = grad_modes(3);
  CHECK((local.next().get() == true && local.next().get() == false));
  CHECK(c10::GradMode::is_enabled());
  const c10::NoGradGuard no_grad;
  CHECK(rpc::rpc_stream<&grad_modes>(1, 1).next().get() == false);
}

TEST_CASE("A method's stream takes turns at its object, and keeps it alive") {
  shared_cluster(3, serve);
  auto ticker = rpc::remote<Ticker>(1);
  auto first = ticker.rpc_stream<&Ticker::ticks>();
  auto second = ticker.rpc_stream<&Ticker::ticks>();
  std::set<int64_t> ticks;
  for (int i = 0; i < 1000; ++i) {
    ticks.insert({first.next().get().value(), second.next().get().value()});
    if (i % 100 == 0) {
      ticks.insert(ticker.rpc_sync<&Ticker::bump>());
    }
  }
  CHECK(ticks.size() == 2010);
  CHECK(ticker.rpc_sync<&Ticker::first_own_tick>(ticker) > 2010);

  const Gate gate = Gate::make();
  auto late = ticker.rpc_stream<&Ticker::ticks_after>(gate);
  CHECK(reached(1, gate));
  ticker = {};
  first = {};
  second = {};
  CHECK(eventually([] { return stats_of(1).open_streams == 1; }));
  CHECK(rpc::rpc_sync<&live_objects>(1) == 1);
  rpc::rpc_sync<&open_gate>(1, gate);
  const auto rest = all_of(std::move(late));
  CHECK(rest.size() == 1);
  CHECK(is_cleaned_up(1));
}

TEST_CASE("A stream ends with its reader or its producer") {
  ProcessCluster cluster(3, serve);
  const Gate gate = Gate::make();
  rpc::rpc_sync<&hold_a_stream>(2, 1, gate);
  CHECK(reached(1, gate));
  cluster.kill(2);
  CHECK(is_cleaned_up(1));

  auto stream = rpc::rpc_stream<&words_after>(1, "w", gate);
  stream.next().get();
  cluster.kill(1);
  CHECK_FAILS(stream.next().get(), rpc::PeerLostError, "worker1");
}

TEST_CASE("A worker that stops destroys the streams that it produces") {
  end_shared_cluster();
  LocalCluster workers(2, serve);
  auto paused = workers[0].rpc_stream<&count>(1, 1'000'000);
  const Gate gate = Gate::make();
  auto waiting = workers[0].rpc_stream<&words_after>(1, "w", gate);
  paused.next().get();
  CHECK(reached_here(gate));
  workers[1].shutdown_now();
  CHECK(live_objects() == 0);
}

}  // namespace
}  // namespace streams
