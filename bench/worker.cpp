// One rank of the benchmark, started by run.py. torch_worker.py does the same work on PyTorch's
// RPC.
//
// Rank 0 runs each task against rank 1, and prints a line of JSON with its raw samples.

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <deque>
#include <functional>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/base/environment.h>
#include <tensorcall/rpc/rpc.h>

#include "growth.h"
#include "harness.h"

namespace rpc = tensorcall;

namespace bench {

constexpr int kServer = 1;

at::Tensor echo(at::Tensor tensor) {
  return tensor;
}

std::int64_t increment(std::int64_t number) {
  return number + 1;
}

at::Tensor negate(at::Tensor tensor) {
  return tensor.neg();
}

std::int64_t count_elements(at::Tensor tensor) {
  return tensor.numel();
}

float last_element(const at::Tensor& tensor) {
  return tensor.const_data_ptr<float>()[tensor.numel() - 1];
}

/// The processor time that all threads of this process have used.
double cpu_seconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

at::Tensor tensor_of(std::int64_t bytes) {
  return at::rand({bytes / std::int64_t{sizeof(float)}});
}

Samples round_trip(std::int64_t bytes, Budget budget) {
  const at::Tensor tensor = tensor_of(bytes);
  return measure(
      budget, [&] { return rpc::rpc_sync<&echo>(kServer, tensor); },
      [&](const at::Tensor& result) { return result.equal(tensor); });
}

/// The caller keeps the tensor, so the call starts with a copy of it.
Samples async_round_trip(std::int64_t bytes, Budget budget) {
  const at::Tensor tensor = tensor_of(bytes);
  return measure(
      budget, [&] { return rpc::rpc_async<&echo>(kServer, tensor).get(); },
      [&](const at::Tensor& result) { return result.equal(tensor); });
}

/// Sends one tensor to all other ranks, each of which reads one element.
Samples broadcast(std::int64_t bytes, Budget budget) {
  const at::Tensor tensor = tensor_of(bytes);
  std::vector<rpc::WorkerInfo> others = rpc::get_workers();
  others.erase(others.begin());
  return measure(
      budget, [&] { return rpc::wait_all(rpc::broadcast<&last_element>(others, tensor)); },
      [&](const std::vector<float>& results) {
        return results == std::vector(others.size(), last_element(tensor));
      });
}

std::uint64_t staged_bytes() {
  return rpc::current_agent().stats().traffic.staged_bytes;
}

/// Returns once a round trip of `tensor` takes channels between devices both ways. The first ones
/// go through the host, until the workers have agreed on their channels.
void await_channels(const at::Tensor& tensor) {
  const auto staged = [] { return staged_bytes() + rpc::rpc_sync<&staged_bytes>(kServer); };
  for (const auto deadline = Clock::now() + Seconds(20); Clock::now() < deadline;) {
    const std::uint64_t before = staged();
    rpc::rpc_sync<&echo>(kServer, tensor);
    if (staged() == before) {
      return;
    }
  }
  throw std::runtime_error("no channel joins the workers' devices: all goes through the host");
}

Samples device_round_trip(const Job& job, std::int64_t bytes, Budget budget) {
  const c10::Device device(job.device);
  const at::Tensor tensor = tensor_of(bytes).to(device);
  if (job.variant == "channels") {
    await_channels(tensor);
  }
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
  const auto call = [&] {
    at::Tensor result = rpc::rpc_sync<&echo>(kServer, tensor);
    stream.synchronize();  // The call may return once the copy is queued.
    return result;
  };
  return measure(budget, call, [&](const at::Tensor& result) {
    return result.device() == tensor.device() && result.equal(tensor);
  });
}

/// Why this process cannot use `device`, or nothing.
std::string obstacle_to(c10::Device device) {
  if (!c10::impl::hasDeviceGuardImpl(device.type())) {
    return "this build's libtorch has no " + c10::DeviceTypeName(device.type());
  }
  const int count = int{c10::impl::getDeviceGuardImpl(device.type())->deviceCount()};
  return count > 0 && device.index() < count ? "" : "this machine has no device " + device.str();
}

Samples remote_then_fetch(std::int64_t bytes, Budget budget) {
  const at::Tensor tensor = tensor_of(bytes);
  return measure(
      budget, [&] { return rpc::remote<&echo>(kServer, tensor).to_here(); },
      [&](const at::Tensor& result) { return result.equal(tensor); });
}

Samples burst(std::int64_t calls, Budget budget) {
  const auto send_all = [&] {
    std::vector<rpc::Future<std::int64_t>> futures;
    futures.reserve(calls);
    for (std::int64_t number = 0; number < calls; ++number) {
      futures.push_back(rpc::rpc_async<&increment>(kServer, number));
    }
    return rpc::wait_all(futures);
  };
  return measure(budget, send_all,
                 [&](const std::vector<std::int64_t>& results) { return results.back() == calls; });
}

rpc::Stream<std::int64_t> count_to(std::int64_t end) {
  for (std::int64_t number = 1; number <= end; ++number) {
    co_yield number;
  }
}

/// One sample, of the time for each of that many values. `deliver` returns their sum.
Samples time_each(std::int64_t values, std::int64_t (*deliver)(std::int64_t)) {
  deliver(values / 10);
  const auto start = Clock::now();
  if (deliver(values) != values * (values + 1) / 2) {
    throw std::runtime_error("the values have the wrong sum");
  }
  return {Seconds(Clock::now() - start).count() / static_cast<double>(values)};
}

Samples values_by_stream(std::int64_t values, Budget /*budget*/) {
  return time_each(values, [](std::int64_t count) {
    std::int64_t sum = 0;
    for (const std::int64_t number : rpc::rpc_stream<&count_to>(kServer, count)) {
      sum += number;
    }
    return sum;
  });
}

Samples values_by_burst(std::int64_t values, Budget /*budget*/) {
  return time_each(values, [](std::int64_t count) {
    std::vector<rpc::Future<std::int64_t>> futures;
    futures.reserve(count);
    for (std::int64_t number = 0; number < count; ++number) {
      futures.push_back(rpc::rpc_async<&increment>(kServer, number));
    }
    std::int64_t sum = 0;
    for (const auto& future : futures) {
      sum += future.get();
    }
    return sum;
  });
}

/// A context with a chain of calls and a pass back through them. Returns the leaf's gradient.
at::Tensor training_step(const at::Tensor& leaf, std::int64_t calls) {
  const rpc::autograd::Context context;
  at::Tensor tensor = leaf;
  for (std::int64_t call = 0; call < calls; ++call) {
    tensor = rpc::rpc_sync<&negate>(kServer, tensor);
  }
  context.backward({tensor.sum()});
  return rpc::autograd::gradient(context.id(), leaf);
}

Samples backward(std::int64_t calls, Budget budget) {
  const at::Tensor leaf = tensor_of(16).requires_grad_();
  const int expected = calls % 2 == 0 ? 1 : -1;
  return measure(
      budget, [&] { return training_step(leaf, calls); },
      [&](const at::Tensor& gradient) { return gradient.eq(expected).all().item<bool>(); });
}

/// The caller's and the server's resident bytes, after each fifth of the contexts.
Samples context_memory(std::int64_t contexts, Budget /*budget*/) {
  const at::Tensor leaf = tensor_of(16).requires_grad_();
  Samples samples;
  for (std::int64_t done = 1; done <= contexts; ++done) {
    training_step(leaf, 1);
    if (done * 5 % contexts < 5) {
      samples.insert(samples.end(), {resident_bytes(), rpc::rpc_sync<&resident_bytes>(kServer)});
    }
  }
  return samples;
}

/// One sample: the share of a core that a connected worker uses, as the mean of the two.
Samples idle(std::int64_t milliseconds, Budget /*budget*/) {
  const auto used = [] { return rpc::rpc_sync<&cpu_seconds>(kServer) + cpu_seconds(); };
  used();
  const double before = used();
  const auto start = Clock::now();
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
  const double after = used();
  return {(after - before) / 2 / Seconds(Clock::now() - start).count()};
}

/// The most that the caller and the server have had resident.
Samples peak_memory(std::int64_t /*size*/, Budget /*budget*/) {
  return {peak_bytes(), rpc::rpc_sync<&peak_bytes>(kServer)};
}

/// The time of one large call, and then of each small one that was made meanwhile.
Samples during_transfer(std::int64_t bytes, Budget /*budget*/) {
  const at::Tensor small = tensor_of(16);
  const at::Tensor large = at::ones({bytes / std::int64_t{sizeof(float)}});
  rpc::rpc_sync<&echo>(kServer, tensor_of(1 << 20));  // Connects.

  Samples samples{0};
  const auto began = Clock::now();
  const auto transfer = rpc::rpc_async<&count_elements>(kServer, large);
  do {
    const auto start = Clock::now();
    rpc::rpc_sync<&echo>(kServer, small);
    samples.push_back(Seconds(Clock::now() - start).count());
  } while (!transfer.done());
  samples.front() = Seconds(Clock::now() - began).count();
  if (transfer.get() != large.numel()) {
    throw std::runtime_error("the large call gave the wrong result");
  }
  return samples;
}

/// The same in every process of a host.
double host_time() {
  return Seconds(Clock::now().time_since_epoch()).count();
}

/// Calls the server until `closes`, and returns the times of the calls that ended since `opens`.
/// Returns nothing if its first call ended too late to take part in all of that window.
std::optional<Samples> call_between(double opens, double closes) {
  const at::Tensor tensor = tensor_of(16);
  if (!rpc::rpc_sync<&echo>(kServer, tensor).equal(tensor)) {
    throw std::runtime_error("a call gave the wrong result");
  }
  double start = host_time();
  if (start >= opens) {
    return std::nullopt;
  }
  Samples samples;
  while (start < closes) {
    rpc::rpc_sync<&echo>(kServer, tensor);
    const double end = host_time();
    if (opens <= end && end < closes) {
      samples.push_back(end - start);
    }
    start = end;
  }
  return samples;
}

/// Every rank but the server calls it in a loop. The calls a second, and then their times.
Samples fan_in(std::int64_t callers, Budget budget) {
  const auto window = [&](double opens, double closes) {
    std::vector<rpc::Future<std::optional<Samples>>> futures;
    for (int rank = 0; rank <= callers; ++rank) {
      if (rank != kServer) {
        futures.push_back(rpc::rpc_async<&call_between>(rank, opens, closes));
      }
    }
    return rpc::wait_all(futures);
  };
  window(0, 0);  // Connects.
  for (int patience = 1;; patience *= 2) {
    const double opens = host_time() + patience * budget.seconds / 4;
    const auto parts = window(opens, opens + budget.seconds);
    if (std::ranges::count(parts, std::optional<Samples>()) == 0) {
      Samples times;
      for (const std::optional<Samples>& part : parts) {
        times.insert(times.end(), part->begin(), part->end());
      }
      Samples samples = thinned(times);
      samples.insert(samples.begin(), static_cast<double>(times.size()) / budget.seconds);
      return samples;
    }
  }
}

void work(const Job& job, int rank) {
  at::set_num_threads(1);
  rpc::Registry registry;
  registry.add<&echo, &increment, &negate, &count_elements, &call_between, &count_to>();
  registry.add<&cpu_seconds, &staged_bytes, &last_element>();
  add_growth_handlers(registry);
  rpc::Options options;
  options.rank = rank;
  options.init_method = job.init_method;
  const c10::Device device(job.device);
  if (!device.is_cpu() && rank != kServer) {
    options.set_device_map(kServer, {{device, device}});
  }
  rpc::Agent agent = rpc::init_rpc("worker" + std::to_string(rank), registry, options);
  if (rank == 0) {
    job.run({{"round_trip", round_trip},
             {"async_round_trip", async_round_trip},
             {"broadcast", broadcast},
             {"device_round_trip", std::bind_front(device_round_trip, std::cref(job))},
             {"remote_then_fetch", remote_then_fetch},
             {"burst", burst},
             {"values_by_stream", values_by_stream},
             {"values_by_burst", values_by_burst},
             {"backward", backward},
             {"context_memory", context_memory},
             {"idle", idle},
             {"peak_memory", peak_memory},
             {"during_transfer", during_transfer},
             {"fan_in", fan_in},
             {"close_contexts", close_contexts},
             {"nested_methods", nested_methods},
             {"remote_chain", remote_chain}});
  }
  agent.shutdown();
}

}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_program(argc, argv, [](const bench::Job& job) {
    if (job.probe) {
      std::cout << bench::obstacle_to(c10::Device(job.device));
      return;
    }
    std::deque<bench::Fork> others;
    for (int rank = 1; rank < job.forked_world_size; ++rank) {
      others.emplace_back([&] { bench::work(job, rank); });
    }
    bench::work(job, rpc::rank_from_environment().value_or(0));
    for (bench::Fork& other : others) {
      other.join();
    }
  });
}
