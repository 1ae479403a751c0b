#include <atomic>
#include <future>
#include <map>

#include <tensorcall/agent/batcher.h>
#include <tensorcall/autograd/autograd.h>

#include "support/probes.h"

using namespace tensorcall::test;

namespace batching {
namespace {

using Tensors = std::vector<rpc::Future<at::Tensor>>;
using TensorBatcher = rpc::Batcher<at::Tensor(at::Tensor)>;

// With this delay, only its size starts a batch.
constexpr auto kNever = 1h;

/// Each element, times the size of its batch.
at::Tensor times_size(const at::Tensor& batch) {
  return batch * batch.size(0);
}
at::Tensor in_threes(const at::Tensor& batch) {
  return times_size(batch);
}
at::Tensor after_a_while(const at::Tensor& batch) {
  return times_size(batch);
}
at::Tensor power(const at::Tensor& batch, int exponent) {
  return batch.pow(exponent);
}
at::Tensor grad_mode(const at::Tensor& batch) {
  return at::full({batch.size(0)}, at::GradMode::is_enabled() ? 1 : 0);
}

at::Tensor misbehave(const at::Tensor& batch, std::string_view how) {
  if (how == "throw") {
    throw std::out_of_range("a bad batch");
  }
  return how == "scalar" ? batch.sum() : how == "long" ? batch.repeat({2, 1}) : batch;
}

struct Inputs {
  std::map<std::string, at::Tensor> named;
  std::optional<at::Tensor> mask;
  at::Tensor unset;
};
struct Outputs {
  at::Tensor total;
  std::vector<at::Tensor> parts;
};
constexpr rpc::Function<"batching.combine", Outputs(Inputs)> combine;

std::atomic<int64_t> rows_seen = 0;
void count_rows(const at::Tensor& batch, int64_t gate) {
  wait_at({gate});
  rows_seen += batch.size(0);
}
void let_time_pass(int milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}
int64_t take_rows_seen() {
  return rows_seen.exchange(0);
}

class Model {
 public:
  rpc::Future<at::Tensor> forward(const at::Tensor& x) { return batcher_(x); }
  rpc::Future<double> total(at::Tensor x) { co_return (co_await batcher_(x)).sum().item<double>(); }
  void resize(int64_t size) { batcher_.set_max_size(size); }
  void sync() {}

 private:
  TensorBatcher batcher_{{.max_size = 2, .max_delay = kNever}, times_size};
};

void serve(Setup& worker) {
  const rpc::BatchOptions pairs{.max_size = 2, .max_delay = kNever};
  add_probes(worker);
  worker.registry.add_batched<&in_threes>({.max_size = 3, .max_delay = kNever})
      .add_batched<&after_a_while>({.max_size = 100, .max_delay = 20ms})
      .add_batched<&times_size>(pairs)
      .add_batched<&power>(pairs)
      .add_batched<&grad_mode>(pairs)
      .add_batched<&misbehave>(pairs)
      .add_batched<&count_rows>({.max_delay = 0s})
      .add_batched<combine>(pairs,
                            [](Inputs in) {
                              const at::Tensor total = in.named.at("a") + in.named.at("b");
                              return Outputs{in.mask ? total * *in.mask : total,
                                             {in.named.at("a"), in.unset}};
                            })
      .add<&let_time_pass, &take_rows_seen, &Model::forward, &Model::total, &Model::resize,
           &Model::sync>()
      .add_constructor<Model>();
  if (worker.rank == 1) {
    worker.options.num_worker_threads = 1;
  }
}

void group() {
  shared_cluster(2, serve);
}

at::Tensor filled(double value, at::IntArrayRef shape = {2}) {
  return at::full(shape, value, at::kFloat);
}

TEST_CASE("Concurrent calls run in batches of the given size, and each gets its row", "[batch]") {
  group();
  const int to = SELF_OR_PEER;
  const int64_t length = GENERATE(2, 40'000);
  Tensors calls;
  for (int i = 0; i < 30; ++i) {
    const at::Tensor x = filled(i, {length});
    calls.push_back(i % 2 == 0 ? rpc::rpc_async<&in_threes>(to, x)
                               : rpc::remote<&in_threes>(to, x).to_here_async());
  }
  for (int i = 0; i < 30; ++i) {
    CHECK(calls[i].get().equal(filled(3 * i, {length})));
  }
}

TEST_CASE("A call that finds no company runs alone after the delay", "[batch]") {
  group();
  const auto start = std::chrono::steady_clock::now();
  CHECK(call<&after_a_while>(ANY_FORM, 1, filled(5)).equal(filled(5)));
  CHECK(std::chrono::steady_clock::now() - start >= 20ms);
}

TEST_CASE("Calls with other shapes, dtypes or layouts get batches of their own", "[batch]") {
  group();
  const std::vector kinds{filled(1),         filled(2, {3}),          filled(3, {}),
                          filled(4, {2, 0}), filled(5).to(at::kLong), filled(6).to_sparse()};
  Tensors calls;
  for (int round = 0; round < 2; ++round) {
    for (const at::Tensor& x : kinds) {
      calls.push_back(rpc::rpc_async<&times_size>(1, x));
    }
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    const at::Tensor& x = kinds[i % kinds.size()];
    const at::Tensor y = calls[i].get();
    CHECK(y.dtype() == x.dtype());
    CHECK(y.layout() == x.layout());
    CHECK(y.to_dense().equal(x.to_dense() * 2));
  }
}

TEST_CASE("Calls share a batch only if their other arguments and grad modes agree", "[batch]") {
  group();
  Tensors powers;
  Tensors modes;
  for (int i = 0; i < 4; ++i) {
    const at::AutoGradMode mode(i % 2 == 1);
    modes.push_back(rpc::rpc_async<&grad_mode>(1, filled(0)));
  }
  for (int i = 0; i < 4; ++i) {
    powers.push_back(rpc::rpc_async<&power>(1, filled(i + 1), 2 + i % 2));
  }
  for (int i = 0; i < 4; ++i) {
    CHECK(modes[i].get().item<int>() == i % 2);
    CHECK(powers[i].get().equal(filled(std::pow(i + 1, 2 + i % 2))));
  }
}

TEST_CASE("Tensors in structs and containers are stacked and split", "[batch]") {
  group();
  std::vector<rpc::Future<Outputs>> calls;
  for (int i = 0; i < 4; ++i) {
    const auto mask = i % 2 == 0 ? std::nullopt : std::optional(filled(-1));
    calls.push_back(
        rpc::rpc_async<combine>(1, Inputs{{{"a", filled(i)}, {"b", filled(10)}}, mask, {}}));
  }
  for (int i = 0; i < 4; ++i) {
    const Outputs out = calls[i].get();
    CHECK(out.total.equal(filled((i + 10) * (i % 2 == 0 ? 1 : -1))));
    CHECK(out.parts.at(0).equal(filled(i)));
    CHECK_FALSE(out.parts.at(1).defined());
  }
}

TEST_CASE("Each autograd context has its own batches and gradients", "[batch][contexts]") {
  group();
  // Each context sends its second call only once both first calls are on their way.
  std::atomic<int> started = 0;
  const auto gradients = [&](double value) {
    const rpc::autograd::Context context;
    const at::Tensor a = filled(value).requires_grad_();
    const at::Tensor b = filled(value + 1).requires_grad_();
    const auto first = rpc::rpc_async<&power>(1, a, 2);
    ++started;
    if (!eventually([&] { return started == 2; })) {
      throw std::runtime_error("the other context did not start");
    }
    const at::Tensor second = rpc::rpc_sync<&power>(1, b, 2);
    context.backward({(first.get() + 10 * second).sum()});
    return at::stack(
        {rpc::autograd::gradient(context.id(), a), rpc::autograd::gradient(context.id(), b)});
  };
  auto other = std::async(std::launch::async, gradients, 5);
  CHECK(gradients(1).equal(at::stack({filled(2), filled(40)})));
  CHECK(other.get().equal(at::stack({filled(10), filled(120)})));
}

TEST_CASE("A body that throws or loses the batch dimension fails only that batch", "[batch]") {
  group();
  const auto [how, message] = GENERATE(table<std::string, std::string>({
      {"throw", "std::out_of_range: a bad batch"},
      {"scalar", "a batch of 2 calls gave a tensor of shape []"},
      {"long", "a batch of 2 calls gave a tensor of shape [4, 2]"},
  }));
  Tensors bad;
  Tensors good;
  for (int i = 0; i < 2; ++i) {
    bad.push_back(rpc::rpc_async<&misbehave>(1, filled(i), how));
    good.push_back(rpc::rpc_async<&misbehave>(1, filled(i), "well"));
  }
  for (int i = 0; i < 2; ++i) {
    CHECK_FAILS(bad[i].get(), rpc::RemoteError, "misbehave", "worker1", message);
    CHECK(good[i].get().equal(filled(i)));
  }
}

TEST_CASE("A call that times out or is cancelled while it waits is left out of its batch",
          "[batch][cancellation]") {
  group();
  const Gate gate = Gate::make();
  const auto first = rpc::rpc_async<&count_rows>(1, filled(1), gate.id);
  REQUIRE(reached(1, gate));
  CHECK_FAILS(rpc::rpc_sync<&count_rows>({1, 50ms}, filled(1), gate.id), rpc::TimeoutError,
              "count_rows");
  auto cancelled = rpc::rpc_async<&count_rows>(1, filled(1), gate.id);
  // The callee has one thread, so by now that call waits for its batch.
  rpc::rpc_sync<&sum>(1, 1, 1);
  CHECK(cancelled.cancel());
  // The callee's clock for the first started on its arrival, which was before this one's.
  rpc::rpc_sync<&let_time_pass>(1, 50);
  const auto last = rpc::rpc_async<&count_rows>(1, filled(1), gate.id);
  rpc::rpc_sync<&open_gate>(1, gate);
  rpc::wait_all(std::vector{first, last});
  CHECK(rpc::rpc_sync<&take_rows_seen>(1) == 2);
}

TEST_CASE("A deferred method returns or awaits a batcher's future",
          "[batch][deferred][coroutines]") {
  group();
  const auto model = rpc::remote<Model>(SELF_OR_PEER);
  const auto total = model.rpc_async<&Model::total>(filled(3));
  CHECK(model.rpc_sync<&Model::forward>(filled(1)).equal(filled(2)));
  CHECK(total.get() == 12);

  const auto alone = model.rpc_async<&Model::forward>(filled(7));
  model.rpc_sync<&Model::sync>();
  CHECK_FALSE(alone.done());
  model.rpc_sync<&Model::resize>(1);
  CHECK(alone.get().equal(filled(7)));
}

TEST_CASE("Calls that come while a batch runs form the next ones", "[batch]") {
  group();
  const Gate gate = Gate::make();
  std::atomic<int> inside = 0;
  const TensorBatcher batcher({.max_size = 4, .max_delay = 0s}, [&](const at::Tensor& batch) {
    const int company = inside++;
    wait_at(gate);
    --inside;
    return times_size(batch) + company;
  });
  Tensors calls{batcher(filled(1))};
  REQUIRE(reached(0, gate));
  for (int i = 0; i < 6; ++i) {
    calls.push_back(batcher(filled(1)));
  }
  open_gate(gate);
  std::vector<float> sizes;
  for (const at::Tensor& row : rpc::wait_all(calls)) {
    sizes.push_back(row[0].item<float>());
  }
  CHECK(sizes == std::vector<float>{1, 4, 4, 4, 4, 2, 2});
}

TEST_CASE("A row does not change with the buffer that the body returned", "[batch][snapshots]") {
  group();
  const at::Tensor buffer = at::zeros({1, 2});
  const TensorBatcher batcher({.max_size = 1},
                              [&](const at::Tensor& x) { return buffer.copy_(x); });
  const at::Tensor first = batcher(filled(1)).get();
  CHECK(batcher(filled(2)).get().equal(filled(2)));
  CHECK(first.equal(filled(1)));
}

TEST_CASE("Destroying a batcher fails its waiting calls and outlasts its body", "[batch]") {
  group();
  const Gate gate = Gate::make();
  std::atomic<bool> returned = false;
  std::optional<TensorBatcher> batcher;
  batcher.emplace(rpc::BatchOptions{.max_size = 2, .max_delay = kNever}, [&](at::Tensor batch) {
    wait_at(gate);
    returned = true;
    return batch;
  });
  const Tensors calls{(*batcher)(filled(1)), (*batcher)(filled(2)), (*batcher)(filled(3))};
  REQUIRE(reached(0, gate));
  auto destroyed = std::async(std::launch::async, [&] {
    batcher.reset();
    return returned.load();
  });
  CHECK(destroyed.wait_for(20ms) == std::future_status::timeout);
  open_gate(gate);
  CHECK(destroyed.get());
  CHECK(calls[1].get().equal(filled(2)));
  CHECK_FAILS(calls[2].get(), rpc::CancelledError, "Batcher was destroyed");
}

TEST_CASE("An immediate stop fails the calls that wait for a batch", "[batch][stopping]") {
  LocalCluster workers(1, serve);
  const TensorBatcher batcher({.max_delay = kNever}, times_size);
  const auto direct = batcher(filled(1));
  const auto model = rpc::remote<Model>(0);
  const auto called = model.rpc_async<&Model::forward>(filled(1));
  model.rpc_sync<&Model::sync>();
  workers[0].shutdown_now();
  CHECK_FAILS(direct.get(), rpc::CancelledError, "worker0 stopped");
  CHECK_THROWS_AS(called.get(), rpc::CancelledError);
  CHECK_FAILS(batcher(filled(1)), rpc::UsageError, "no agent is running");
}

TEST_CASE("A graceful stop lets a waiting batch run", "[batch][stopping]") {
  LocalCluster workers(1);
  const TensorBatcher batcher({.max_delay = 50ms}, times_size);
  const auto waiting = batcher(filled(1));
  workers.finish();
  CHECK(waiting.get().equal(filled(1)));
}

TEST_CASE("A batch's bounds are checked", "[batch]") {
  CHECK_FAILS(rpc::Registry().add_batched<&times_size>({.max_size = 0}), rpc::UsageError,
              "max_size must be at least 1, not 0");
  CHECK_FAILS(TensorBatcher({.max_delay = -1ms}, times_size), rpc::UsageError, "max_delay");
  CHECK_FAILS(TensorBatcher({}, times_size).set_max_size(-1), rpc::UsageError, "not -1");
}

}  // namespace
}  // namespace batching
