// One rank of the benchmark, started by run.py. torch_worker.py does the same work on PyTorch's
// RPC.
//
// Rank 0 runs each task against rank 1, and prints a line of JSON with its raw samples.

#include <chrono>
#include <cstdint>
#include <ctime>
#include <exception>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>
#include <unistd.h>
#include <utility>
#include <vector>

#include <ATen/Parallel.h>
#include <ATen/ops/rand.h>
#include <CLI/CLI.hpp>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/rpc/rpc.h>
#include <tensorcall/transport/environment.h>

namespace rpc = tensorcall;

namespace bench {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Samples = std::vector<double>;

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

double resident_bytes() {
  double all_pages = 0;
  double resident_pages = 0;
  if (std::ifstream sizes("/proc/self/statm"); !(sizes >> all_pages >> resident_pages)) {
    throw std::runtime_error("cannot read /proc/self/statm");
  }
  return resident_pages * static_cast<double>(::sysconf(_SC_PAGESIZE));
}

/// The processor time that all threads of this process have used.
double cpu_seconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

/// How long a task runs.
struct Budget {
  double seconds = 0;
  std::size_t min_samples = 0;
};

/// Times `operation` over and over. The clock stops before its result is freed.
template <typename Operation>
Samples repeat(Budget budget, const Operation& operation) {
  Samples samples;
  const auto deadline = Clock::now() + Seconds(budget.seconds);
  while (samples.size() < budget.min_samples || Clock::now() < deadline) {
    const auto start = Clock::now();
    [[maybe_unused]] const auto result = operation();
    samples.push_back(Seconds(Clock::now() - start).count());
  }
  return samples;
}

/// Checks a result and warms up, and then measures.
template <typename Operation, typename Check>
Samples measure(Budget budget, const Operation& operation, const Check& is_right) {
  if (!is_right(operation())) {
    throw std::runtime_error("a call gave the wrong result");
  }
  repeat({.seconds = budget.seconds / 4, .min_samples = 2}, operation);
  return repeat(budget, operation);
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

using Kinds = std::map<std::string, std::function<Samples(std::int64_t size, Budget)>>;

void print(const Samples& samples) {
  const char* separator = "";
  std::cout << '[';
  for (const double sample : samples) {
    std::cout << std::exchange(separator, ",") << sample;
  }
  std::cout << "]\n" << std::flush;
}

int run(int argc, char** argv) {
  const Kinds kinds{
      {"round_trip", round_trip}, {"remote_then_fetch", remote_then_fetch}, {"burst", burst},
      {"backward", backward},     {"context_memory", context_memory},       {"idle", idle}};
  rpc::Options options;
  Budget budget;
  std::vector<std::pair<std::string, std::int64_t>> tasks;

  CLI::App app("One rank of the benchmark. ./dev bench starts it.");
  app.add_option("--init-method", options.init_method, "Where the ranks meet")->required();
  app.add_option("--seconds", budget.seconds, "How long to time each task")->required();
  app.add_option("--min-samples", budget.min_samples, "The fewest samples of a task")->required();
  app.add_option("--task", tasks, "A kind of work and its size")
      ->check(CLI::Validator(CLI::IsMember(kinds)).application_index(0));
  CLI11_PARSE(app, argc, argv);

  at::set_num_threads(1);
  rpc::Registry registry;
  registry.add<&echo, &increment, &negate, &resident_bytes, &cpu_seconds>();
  const int rank = rpc::rank_from_environment().value_or(0);
  rpc::Agent agent = rpc::init_rpc("worker" + std::to_string(rank), registry, options);
  if (rank == 0) {
    for (const auto& [kind, size] : tasks) {
      print(kinds.at(kind)(size, budget));
    }
  }
  agent.shutdown();
  return 0;
}

}  // namespace bench

int main(int argc, char** argv) {
  try {
    return bench::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "bench_worker: " << error.what() << '\n';
    return 1;
  }
}
