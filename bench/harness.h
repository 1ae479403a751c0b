// What the benchmark's programs share: their flags, their timing and their output. It needs nothing
// of libtorch or tensorcall.
#pragma once

#include <cerrno>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <sys/types.h>
#include <system_error>
#include <utility>
#include <vector>

namespace bench {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Samples = std::vector<double>;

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

/// Of very many samples, evenly spaced ranks from the least to the greatest.
Samples thinned(Samples samples);

/// Checks a result and warms up, and then measures.
template <typename Operation, typename Check>
Samples measure(Budget budget, const Operation& operation, const Check& is_right) {
  if (!is_right(operation())) {
    throw std::runtime_error("a call gave the wrong result");
  }
  repeat({.seconds = budget.seconds / 4, .min_samples = 2}, operation);
  return thinned(repeat(budget, operation));
}

/// Bytes that differ from their neighbours, so that a misplaced one shows.
std::string payload_of(std::int64_t size);

using Kinds = std::map<std::string, std::function<Samples(std::int64_t size, Budget)>>;

/// What the flags ask of a program.
struct Job {
  std::string init_method;
  /// If not 0, this process is rank 0 of that many, and forks the others.
  int forked_world_size = 0;
  /// Which of its ways a program is to take.
  std::string variant;
  /// Where the tensors of the tasks that are about devices live.
  std::string device = "cpu";
  /// Only print why that device cannot be used, if it cannot.
  bool probe = false;
  Budget budget;
  std::vector<std::pair<std::string, std::int64_t>> tasks;

  /// Prints a line of JSON for each task, with its raw samples.
  void run(const Kinds& kinds) const;
};

/// The body of a `main`. Returns the exit code.
int run_program(int argc, char** argv, const std::function<void(const Job&)>& program);

/// A fork of this process, which must have no other thread. It dies with this object or process.
class Fork {
 public:
  explicit Fork(const std::function<void()>& work);
  Fork(const Fork&) = delete;
  Fork& operator=(const Fork&) = delete;
  ~Fork();

  /// Throws unless the work ends well.
  void join();

 private:
  pid_t id_ = 0;
};

/// Returns the result of a system call, or throws if it is negative.
template <typename Result>
Result checked(Result result, const char* call) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), call);
  }
  return result;
}

}  // namespace bench
