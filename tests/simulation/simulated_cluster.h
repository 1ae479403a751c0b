#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "simulation/network.h"
#include "simulation/scheduler.h"
#include "support/cluster.h"

namespace tensorcall::test {

/// Is empty if the variable is unset, and throws if it holds anything but a whole number.
std::optional<uint64_t> number_from_environment(const char* name);

/// The value of SIMULATION_SEED, which asks for one schedule and for its trace.
std::optional<uint64_t> chosen_seed();

/// Prints a line with the simulated time, if a seed was chosen.
void trace(const std::string& line);

/// Like a LocalCluster, but on a Network and under a Scheduler. While it lives, time passes only
/// when every thread waits, so a test moves the clock by sleeping, and no wait takes real time.
///
/// A sanitizer needs libc's thread functions for itself, so under one the threads and the clock are
/// real. Outside handlers, the free functions use worker0.
class SimulatedCluster {
 public:
  using Configure = std::function<void(Setup&)>;

  explicit SimulatedCluster(int world_size, const Configure& configure = nullptr,
                            uint64_t seed = chosen_seed().value_or(0),
                            const Preemption& preemption = {});
  /// Does `finish`, and fails the test if that throws, unless an exception is leaving the test.
  ~SimulatedCluster();

  Agent& operator[](int rank) { return agents_.at(rank); }
  int size() const { return static_cast<int>(agents_.size()); }
  Network& network() { return network_; }

  /// Runs `action` for all agents at once, each on a thread of its own, where Catch2's checks do
  /// not work. Once all have ended, throws the error of the lowest rank that had one.
  void on_each(const std::function<void(Agent&)>& action);

  /// Ends a worker as a crash would: nothing that it does while it stops reaches the others.
  void kill(int rank);

  /// Stops gracefully, and throws if that fails. After a loss, the workers may report it.
  void finish();

  /// Is equal for two runs if their threads and their messages took the same order.
  uint64_t fingerprint() const;

 private:
  std::optional<Scheduler> scheduler_;
  Network network_;
  std::vector<Agent> agents_;
};

}  // namespace tensorcall::test
