#include <tensorcall/agent/batcher.h>

#include "device/devices.h"
#include "late_device/late_device.h"
#include "support/captured_log.h"

namespace streams {
namespace {

using namespace tensorcall::test;
using Tensors = std::map<std::string, std::vector<at::Tensor>>;

c10::Stream current(c10::Device on) {
  return rpc::detail::current_stream(on);
}

/// Leaves another stream current, with the result still to be computed on it.
at::Tensor made_on_other_stream(double value, int64_t size) {
  const c10::Stream other = OtherStream(device(0)).stream();
  c10::impl::getDeviceGuardImpl(other.device_type())->exchangeStream(other);
  return pending(value, size, device(0));
}

bool is_on_default_stream() {
  return current(device(0)) ==
         c10::impl::getDeviceGuardImpl(device(0).type())->getDefaultStream(device(0));
}

rpc::Future<at::Tensor> promised_on_other_stream(double value, int64_t size) {
  const OtherStream other(device(0));
  const rpc::Promise<at::Tensor> promise;
  promise.set_value(pending(value, size, device(0)));
  return promise.get_future();
}

rpc::Future<bool> keeps_stream_across_await(Gate gate) {
  const OtherStream other(device(0));
  co_await pass_later(gate);
  co_return current(device(0)) == other.stream();
}

/// Yields a new tensor for each odd value, and one that it keeps changing for each even one.
rpc::Stream<at::Tensor> yield_on_other_stream(int end, int64_t size) {
  const OtherStream other(device(0));
  const at::Tensor kept = pending(0, size, device(0));
  for (int value = 0; value < end; value += 2) {
    co_yield kept;
    kept.add_(2);
    co_yield pending(value + 1, size, device(0));
  }
}

rpc::Queue<at::Tensor> make_tensor_queue() {
  return rpc::Queue<at::Tensor>(2);
}

Tensors make_tensors(double value) {
  return {{"a", {pending(value, 5, device(0)), pending(value, 100'000, device(1))}}};
}

bool all_hold(const Tensors& tensors, double value) {
  return std::ranges::all_of(tensors.at("a"), [&](const at::Tensor& x) { return holds(x, value); });
}

/// Has no codec, so the library cannot see its tensor.
class Total {
 public:
  Total() : sum_(pending(0, 5, device(0))) {}
  void add(const at::Tensor& x) { sum_.add_(x.to(device(0))); }
  at::Tensor get() const { return sum_; }

 private:
  at::Tensor sum_;
};

class Journal {
 public:
  void note(int64_t number, const at::Tensor& /*x*/) { numbers_.push_back(number); }
  std::vector<int64_t> numbers() const { return numbers_; }

 private:
  std::vector<int64_t> numbers_;
};

std::pair<int64_t, int64_t> faults_of_late_device() {
  return {late::device_synchronizations(), late::reused_blocks()};
}

void serve(Setup& worker) {
  add_device_handlers(worker);
  set_device_maps(worker);
  worker.options.num_worker_threads = 2;
  worker.registry
      .add<&made_on_other_stream, &is_on_default_stream, &promised_on_other_stream, &make_tensors>()
      .add<&Total::add, &Total::get, &Journal::note, &Journal::numbers, &faults_of_late_device>()
      .add<&yield_on_other_stream, &make_tensor_queue>()
      .add_constructor<Total>()
      .add_constructor<Journal>();
}

/// For two workers, each of which gets the tensors of the other's device on its CPU.
void serve_pair_on_cpu(Setup& worker) {
  add_device_handlers(worker);
  worker.options.set_device_map(1 - worker.rank, {{device(0), at::kCPU}});
}

/// At its end, checks that no worker has synchronized a device or freed memory too early.
struct Watched {
  ~Watched() {
    for (int rank = 0; !on_real_gpu() && std::uncaught_exceptions() == 0 && rank < 4; ++rank) {
      CHECK(rpc::rpc_sync<&faults_of_late_device>(rank) == std::pair<int64_t, int64_t>{0, 0});
    }
  }

  ProcessCluster& cluster = device_group(serve);
};

/// Makes other streams current on both devices.
struct OtherStreams {
  OtherStream first{device(0)};
  OtherStream second{device(1)};
};

TEST_CASE("An argument is sent with what its stream has yet to compute", "[streams]") {
  const Watched group;
  const int to = GENERATE(0, kSwapped, kCrossed);
  const int64_t size = SMALL_OR_LARGE;
  const Form form = ANY_FORM;
  CHECK(call<&arrives_with>(form, to, pending(1, size, device(0)), 1.0));
  const OtherStream other(device(0));
  CHECK(call<&arrives_with>(form, to, pending(2, size, device(0)), 2.0));
}

TEST_CASE("An argument on a device may be changed or freed as soon as it is sent", "[streams]") {
  const Watched group;
  const int to = GENERATE(0, kSwapped, kCrossed);
  const OtherStream other(device(0));
  at::Tensor x = pending(1, SMALL_OR_LARGE, device(0));
  const auto arrived = rpc::rpc_async<&arrives_with>(to, x, 1.0);
  CHECK(holds(x.fill_(2), 2));
  x.reset();
  CHECK(arrived.get());
}

TEST_CASE("Streams, queues and broadcasts follow the work on their tensors", "[streams]") {
  const Watched group;
  const int to = GENERATE(0, kSwapped, kCrossed);
  const int64_t size = SMALL_OR_LARGE;
  const OtherStreams others;
  int expected = 0;
  for (const at::Tensor& value : rpc::rpc_stream<&yield_on_other_stream>(to, 8, size)) {
    CHECK(holds(value, expected++));
  }
  CHECK(expected == 8);

  const auto queue = rpc::rpc_sync<&make_tensor_queue>(to);
  const auto early = queue.pop_async();
  queue.push(pending(1, size, device(0)));
  queue.push(pending(2, size, device(0)));
  CHECK(holds(early.get(), 1));
  CHECK(holds(queue.pop(), 2));

  const at::Tensor x = pending(3, size, device(0));
  const auto arrivals = rpc::broadcast<&arrives_with>({to, kSwapped, kCrossed}, x, 3.0);
  x.fill_(4);
  CHECK(rpc::wait_all(arrivals) == std::vector{true, true, true});
}

TEST_CASE("A result is sent with what its stream has yet to compute", "[streams]") {
  const Watched group;
  const int to = GENERATE(0, kSwapped, kCrossed);
  const int64_t size = SMALL_OR_LARGE;
  const Form form = ANY_FORM;
  CHECK(holds(call<&make_pending>(form, to, 1.0, size, device(0)), 1));
  CHECK(holds(call<&promised_on_other_stream>(form, to, 2.0, size), 2));
  CHECK(holds(call<&made_on_other_stream>(form, to, 3.0, size), 3));
  for (int i = 0; i < 4; ++i) {
    CHECK(rpc::rpc_sync<&is_on_default_stream>(to));
  }
}

TEST_CASE("A future's value is ready on each stream that waits for it", "[streams]") {
  const Watched group;
  const auto future = rpc::rpc_async<&make_tensors>(GENERATE(0, kSwapped), 4.0);
  {
    const OtherStreams first_to_wait;
    future.get();
  }
  const OtherStreams second_to_wait;
  CHECK(all_hold(future.get(), 4));
}

TEST_CASE("A promise's value is ready on the streams that wait for it", "[streams]") {
  const Watched group;
  const rpc::Promise<Tensors> promise;
  const auto continued = promise.get_future().then([](const auto& done) {
    const OtherStreams continuing;
    return all_hold(done.get(), 5);
  });
  {
    const OtherStreams producing;
    promise.set_value(make_tensors(5));
  }
  const OtherStreams consuming;
  CHECK(continued.get());
  CHECK(all_hold(rpc::wait_all(std::vector{promise.get_future()}).at(0), 5));
}

TEST_CASE("A value is not freed under a stream that has yet to read it", "[streams]") {
  const Watched group;
  const bool is_local = GENERATE(false, true);
  const OtherStreams consuming;
  pending(0, 1, device(0));
  const at::Tensor copy = [&] {
    const auto future = is_local ? promised_on_other_stream(7, 100'000)
                                 : rpc::rpc_async<&make_pending>(kSwapped, 7.0, 100'000, device(1));
    return future.get() + 0;
  }();
  for (int i = 0; i < 40; ++i) {
    const OtherStream reusing(device(0));
    at::empty({100'000}, device(0)).fill_(-1);
  }
  CHECK(holds(copy, 7));
}

rpc::Future<bool> holds_after_waiting(at::Tensor x, rpc::Future<void> signal) {
  co_await signal;
  co_return holds(x, 8);
}

TEST_CASE("A continuation or coroutine goes on after the work that came before it", "[streams]") {
  const Watched group;
  const Gate gate = Gate::make();
  const auto signal = rpc::rpc_async<&wait_at>(kUnmapped, gate);
  const auto resumed = [&] {
    const OtherStream other(device(0));
    return holds_after_waiting(pending(8, 5, device(0)), signal);
  }();
  const OtherStream other(device(0));
  const auto continued =
      signal.then([x = pending(9, 5, device(0))](const auto&) { return holds(x, 9); });
  rpc::rpc_sync<&open_gate>(kUnmapped, gate);
  CHECK(resumed.get());
  CHECK(continued.get());
}

TEST_CASE("A coroutine's stream goes with it, and stays on no thread", "[streams]") {
  const Watched group;
  const Gate gate = Gate::make();
  const auto kept = keeps_stream_across_await(gate);
  CHECK(is_on_default_stream());
  open_gate(gate);
  CHECK(kept.get());
  CHECK(is_on_default_stream());
}

TEST_CASE("A referenced value is ready on the stream that fetches it", "[streams]") {
  const Watched group;
  const rpc::RRef<Tensors> far = rpc::remote<&make_tensors>(kSwapped, 1.0);
  std::array<rpc::RRef<Tensors>, 3> near;
  for (auto& ref : near) {
    const OtherStreams producing;
    ref = rpc::make_rref(make_tensors(2));
  }
  const OtherStreams consuming;
  CHECK(all_hold(far.to_here(), 1));
  CHECK(all_hold(far.to_here_async().get(), 1));
  CHECK(all_hold(near[0].to_here(), 2));
  CHECK(all_hold(near[1].to_here_async().get(), 2));
  CHECK(all_hold(near[2].local_value(), 2));
}

TEST_CASE("An object's methods follow each other on whatever streams they run", "[streams]") {
  const Watched group;
  const rpc::RRef<Total> total = rpc::remote<Total>(0);
  for (int i = 0; i < 3; ++i) {
    const OtherStream other(device(0));
    total.with_local([](Total& local) { local.add(pending(1, 5, device(0))); });
    total.rpc_async<&Total::add>(torch::full({5}, 10.0));
  }
  CHECK(holds(total.rpc_sync<&Total::get>(), 33));
}

inline constexpr rpc::Function<"streams.add_to_shared", void()> add_to_shared;

TEST_CASE("A call to oneself is ordered like a local one", "[streams]") {
  need_device();
  at::Tensor shared;
  LocalCluster alone(1, [&](Setup& worker) {
    worker.options.devices = {device(0)};
    worker.registry.add<add_to_shared>([&] { shared.add_(pending(3, 5, device(0))); });
  });
  const OtherStream other(device(0));
  shared = pending(3, 5, device(0));
  alone[0].rpc_sync<add_to_shared>(0);
  CHECK(holds(shared, 6));
}

TEST_CASE("Gathered and batched tensors are ordered after their producers", "[streams]") {
  need_device();
  LocalCluster workers(2, [](Setup& worker) {
    worker.options.set_device_map(1 - worker.rank, {{device(0), device(0)}});
  });
  std::atomic<int> right = 0;
  workers.on_each([&](rpc::Agent& agent) {
    const OtherStream other(device(0));
    const auto all = agent.all_gather(pending(agent.get_worker_info().rank, 5, device(0)));
    right += holds(all.at(0), 0) && holds(all.at(1), 1) ? 1 : 0;
  });
  CHECK(right == 2);

  const rpc::Batcher<at::Tensor(at::Tensor)> doubling({.max_size = 2, .max_delay = kPatience},
                                                      [](const at::Tensor& x) { return x * 2; });
  std::vector<rpc::Future<at::Tensor>> rows;
  for (const double value : {1, 2}) {
    const OtherStream other(device(0));
    rows.push_back(doubling(pending(value, 5, device(0))));
  }
  const OtherStream other(device(0));
  CHECK(holds(rows[0].get(), 2));
  CHECK(holds(rows[1].get(), 4));
}

TEST_CASE("A stream that is busy holds back neither its thread nor other calls", "[streams]") {
  need_simulated_device();
  const Watched group;
  const int to = GENERATE(kSwapped, kCrossed);
  const rpc::RRef<Journal> journal = rpc::remote<Journal>(to);
  const OtherStream other(device(0));
  std::optional<late::Hold> hold(std::in_place, other.stream());
  const auto first = journal.rpc_async<&Journal::note>(1, pending(1, 5, device(0)));
  const auto second = journal.rpc_async<&Journal::note>(2, at::Tensor());

  CHECK(rpc::rpc_sync<&sum>(to, 1, 2) == 3);
  {
    const OtherStream free(device(0));
    CHECK(rpc::rpc_sync<&arrives_with>(to, pending(1, 5, device(0)), 1.0));
  }
  CHECK_FALSE(first.done());
  CHECK_FALSE(second.done());
  hold.reset();
  CHECK(journal.rpc_sync<&Journal::numbers>() == std::vector<int64_t>{1, 2});
}

TEST_CASE("A device that fails ends its calls at once, and takes no room from later ones",
          "[streams]") {
  need_simulated_device();
  LocalCluster workers(2, [](Setup& worker) {
    serve_pair_on_cpu(worker);
    worker.options.limits.max_queued_bytes = 65536;
  });
  const CapturedLog log;
  late::set_failing(true);
  CHECK_FAILS(workers[0].rpc_sync<&where>(1, pending(1, 100'000, device(0))), rpc::ProtocolError,
              "worker1", "data is missing");
  late::set_failing(false);
  CHECK(workers[0].rpc_sync<&arrives_with>({1, kPatience}, pending(1, 100'000, device(0)), 1.0));
  CHECK_THAT(log.text(), Catch::Matchers::ContainsSubstring("the late device has failed"));
}

TEST_CASE("A device that never finishes hangs neither a call nor a stop", "[streams]") {
  need_simulated_device();
  LocalCluster workers(2, serve_pair_on_cpu);
  const OtherStream other(device(0));
  const late::Hold hold(other.stream());
  CHECK_FAILS(workers[0].rpc_sync<&where>({1, 50ms}, pending(1, 5, device(0))), rpc::TimeoutError,
              "worker1");
  workers.finish();
  CHECK_FAILS(workers[0].rpc_sync<&sum>(1, 1, 2), rpc::UsageError, "stopped");
}

}  // namespace
}  // namespace streams
