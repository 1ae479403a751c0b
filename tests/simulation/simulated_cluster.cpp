#include "simulation/simulated_cluster.h"

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <iostream>

#include <ATen/Parallel.h>
#include <catch2/catch_test_macros.hpp>

#include "support/patience.h"
#include "support/sanitized.h"
#include "support/threads.h"

namespace tensorcall::test {

std::optional<uint64_t> chosen_seed() {
  static const std::optional<uint64_t> seed = number_from_environment("SIMULATION_SEED");
  return seed;
}

std::optional<uint64_t> number_from_environment(const char* name) {
  const char* text = std::getenv(name);
  if (text == nullptr) {
    return std::nullopt;
  }
  uint64_t number = 0;
  const char* end = text + std::strlen(text);
  if (const auto parsed = std::from_chars(text, end, number);
      parsed.ec != std::errc() || parsed.ptr != end) {
    throw std::invalid_argument(std::string(name) + " must be a whole number, and is '" + text +
                                "'");
  }
  return number;
}

void trace(const std::string& line) {
  if (const Scheduler* scheduler = Scheduler::current(); scheduler != nullptr && chosen_seed()) {
    std::cout << (scheduler->now() - Scheduler::kStart) / 1us << " us: " << line << '\n'
              << std::flush;
  }
}

SimulatedCluster::SimulatedCluster(int world_size, const Configure& configure, uint64_t seed,
                                   const Preemption& preemption)
    : scheduler_(kSanitized ? std::nullopt : std::make_optional<Scheduler>(seed, preemption)),
      network_(world_size, chosen_seed() ? Network::Trace(&trace) : nullptr) {
  at::set_num_threads(1);  // The scheduler cannot see how OpenMP's threads wait.
  std::deque<Setup> setups;
  std::vector<WorkerInfo> workers;
  for (int rank = 0; rank < world_size; ++rank) {
    Setup& setup = setups.emplace_back(rank, world_size, "");
    // Each of these has a thread that waits for the system, which the scheduler cannot see.
    setup.options.status = false;
    setup.options.trace = "";
    if (configure) {
      configure(setup);
    }
    workers.push_back({setup.name, rank});
  }
  agents_.reserve(world_size);
  for (const Setup& setup : setups) {
    agents_.push_back(detail::start_agent_over(setup.wrap(network_.transport_of(setup.rank)),
                                               workers, setup.rank, setup.registry, setup.options));
  }
}

SimulatedCluster::~SimulatedCluster() {
  try {
    if (std::uncaught_exceptions() == 0) {
      finish();
    }
  } catch (const std::exception& error) {
    FAIL_CHECK("the group did not end well: " << error.what());
  }
}

void SimulatedCluster::on_each(const std::function<void(Agent&)>& action) {
  in_parallel(size(), [&](int rank) { action(agents_[rank]); });
}

void SimulatedCluster::kill(int rank) {
  network_.cut_off(rank);
  agents_.at(rank).shutdown_now();
}

void SimulatedCluster::finish() {
  if (network_.is_closed()) {
    return;
  }
  on_each([loss_expected = network_.has_cuts()](Agent& agent) {
    try {
      agent.shutdown(kPatience);
    } catch (const PeerLostError&) {
      if (!loss_expected) {
        throw;
      }
    }
  });
}

uint64_t SimulatedCluster::fingerprint() const {
  uint64_t both = network_.fingerprint();
  fold(both, scheduler_ ? scheduler_->fingerprint() : 0);
  return both;
}

}  // namespace tensorcall::test
