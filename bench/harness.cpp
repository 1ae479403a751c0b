#include "harness.h"

#include <algorithm>
#include <csignal>
#include <exception>
#include <iostream>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <CLI/CLI.hpp>

namespace bench {
namespace {

int exit_code_of(const std::function<void()>& work) {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

}  // namespace

Samples thinned(Samples samples) {
  constexpr std::size_t kKept = 10'001;
  if (samples.size() <= kKept) {
    return samples;
  }
  std::ranges::sort(samples);
  Samples kept(kKept);
  for (std::size_t i = 0; i < kKept; ++i) {
    kept[i] = samples[i * (samples.size() - 1) / (kKept - 1)];
  }
  return kept;
}

std::string payload_of(std::int64_t size) {
  std::string bytes(size, '\0');
  std::ranges::generate(bytes, [i = 0U]() mutable { return static_cast<char>(++i % 251); });
  return bytes;
}

void Job::run(const Kinds& kinds) const {
  for (const auto& [kind, size] : tasks) {
    if (!kinds.contains(kind)) {
      throw std::invalid_argument("this program has no kind of work named " + kind);
    }
    const Samples samples = kinds.at(kind)(size, budget);
    const char* separator = "";
    std::cout << '[';
    for (const double sample : samples) {
      std::cout << std::exchange(separator, ",") << sample;
    }
    std::cout << "]\n" << std::flush;
  }
}

int run_program(int argc, char** argv, const std::function<void(const Job&)>& program) {
  Job job;
  CLI::App app("A part of the benchmark. ./dev bench starts it.");
  app.add_option("--init-method", job.init_method, "Where the ranks meet");
  app.add_option("--fork", job.forked_world_size, "Be rank 0 of this many, and fork the others");
  app.add_option("--variant", job.variant, "Which of the program's ways to take");
  app.add_option("--device", job.device, "The device of the tasks that use one");
  app.add_flag("--probe", job.probe, "Only print why the device cannot be used, if it cannot");
  app.add_option("--seconds", job.budget.seconds, "How long to time each task")->required();
  app.add_option("--min-samples", job.budget.min_samples, "The fewest samples of a task")
      ->required();
  app.add_option("--task", job.tasks, "A kind of work and its size");
  CLI11_PARSE(app, argc, argv);
  return exit_code_of([&] { program(job); });
}

Fork::Fork(const std::function<void()>& work) {
  const pid_t parent = ::getpid();
  id_ = checked(::fork(), "fork");
  if (id_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::_exit(::getppid() == parent ? exit_code_of(work) : 1);
  }
}

Fork::~Fork() {
  if (id_ != 0) {
    ::kill(id_, SIGKILL);
    ::waitpid(id_, nullptr, 0);
  }
}

void Fork::join() {
  int status = 0;
  checked(::waitpid(std::exchange(id_, 0), &status, 0), "waitpid");
  if (status != 0) {
    throw std::runtime_error("a forked process ended with status " + std::to_string(status));
  }
}

}  // namespace bench
