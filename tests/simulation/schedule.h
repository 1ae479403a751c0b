// A scenario is a function that takes a Schedule, starts a group on it, does random work and checks
// invariants. schedules_test.cpp runs each for many seeds. Only one of a schedule's threads runs at
// a time, so a scenario's records need no lock, and the handlers of all workers can share them.
#pragma once

#include <functional>
#include <future>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <tensorcall/rpc/rpc.h>

#include "simulation/simulated_cluster.h"
#include "support/patience.h"

namespace tensorcall::test {

using Clock = std::chrono::steady_clock;

enum class End : uint8_t { Value, Thrown, Timeout, Overloaded, Cancelled, Lost, Misuse, Other };

/// How an operation ended.
struct Outcome {
  End end = End::Value;
  /// For an error that came through handlers, how the innermost call ended.
  End root = End::Value;
  std::string text = {};

  bool mentions(std::string_view part) const { return text.find(part) != std::string::npos; }
};

Outcome attempt(const std::function<void()>& operation);

/// One run of a scenario. Its seed decides the group's size and threads, the network's delays, how
/// threads are preempted, and which faults happen when.
class Schedule : public Random {
 public:
  explicit Schedule(uint64_t seed);
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;
  ~Schedule();

  /// Starts the group. Its calls have no default timeout, so one that is never answered is a hang.
  void start(const SimulatedCluster::Configure& configure);
  /// From now on the network may pause, and in half of all schedules links are cut or workers die.
  void start_faults();
  /// Runs `client` on that many threads of each worker, and waits for them.
  void run_clients(int threads, const std::function<void(Agent& agent, int rank)>& client);
  /// Waits for the faults to be over, and for all that is under way to end.
  void settle();
  /// Has each worker stop gracefully at a time of its own, and checks how that ends. `on_stopped`
  /// is called whenever one has stopped without an error.
  void stop(const std::function<void()>& on_stopped = nullptr);

  Agent& operator[](int rank) { return (*cluster_)[rank]; }
  int size() const { return size_; }
  int any_rank() { return below(size_); }

  /// A random time, of at most that many of the network's usual delays.
  Duration delays(int most) { return up_to(most * delay_); }
  void sleep(int most_delays);
  /// Whether messages without large tensors arrive in order, as on the real transports.
  bool keeps_small_in_order() const { return keeps_small_in_order_; }

  bool has_losses() const { return !cuts_.empty(); }
  bool is_dead(int rank) const { return is_cut(rank, rank); }
  /// Whether the two have lost each other or are about to, or either is dead.
  bool is_cut(int a, int b) const { return cuts_.contains(std::minmax(a, b)); }

  /// Records a violation unless `holds`. The schedule goes on.
  void check(bool holds, std::string_view invariant);
  /// Checks that an operation ended in one of the `allowed` ways, or by a loss if there has been
  /// any.
  void check_end(const Outcome& outcome, const std::set<End>& allowed) {
    check_end(outcome, allowed, has_losses());
  }
  /// The same, for a scenario that knows which losses can reach the operation.
  void check_end(const Outcome& outcome, const std::set<End>& allowed, bool is_hit_by_loss);
  /// Checks that no worker counts a call, a reference or a context any more.
  void check_nothing_is_left();
  /// Records that this schedule has reached a case that its scenario is meant to reach.
  void reach(const std::string& name);

  const std::vector<std::string>& violations() const { return violations_; }
  const std::set<std::string>& reached() const { return reached_; }
  uint64_t fingerprint() const { return cluster_->fingerprint(); }

 private:
  void pause_some_messages();
  void lose_something();

  const int size_;
  const Duration delay_;
  const bool keeps_small_in_order_;
  const Preemption preemption_;
  /// The lower rank comes first. A dead worker is also cut from itself.
  std::set<std::pair<int, int>> cuts_;
  std::vector<std::string> violations_;
  std::set<std::string> reached_;
  std::optional<SimulatedCluster> cluster_;
  std::future<void> faults_;
};

/// The one that is running, for handlers.
Schedule& schedule();

using Scenario = void (*)(Schedule&);

void calls_scenario(Schedule& run);
void flow_control_scenario(Schedule& run);
void turns_scenario(Schedule& run);
void references_scenario(Schedule& run);
void backward_scenario(Schedule& run);
void streams_scenario(Schedule& run);
void queues_scenario(Schedule& run);
void stopping_scenario(Schedule& run);

}  // namespace tensorcall::test
