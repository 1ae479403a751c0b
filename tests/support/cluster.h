// Groups of workers on a free port. Like any worker, they obey the TENSORCALL_* variables.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/launch/posix.h>
#include <tensorcall/rpc/start.h>

#include "support/process.h"

namespace tensorcall::test {

/// A free loopback port, kept from others while this lives.
class FreePort : public detail::ReservedPort {
 public:
  std::string init_method() const { return "tcp://127.0.0.1:" + std::to_string(number()); }
};

/// What one worker starts with. It comes ready to start, and a test changes what it cares about.
struct Setup {
  Setup(int own_rank, int world_size, const std::string& init_method);

  Agent start() const { return detail::start_agent(name, registry, options, wrap); }

  const int rank;
  /// "worker0", "worker1" and so on.
  std::string name;
  Registry registry;
  Options options;
  /// See `tamper`.
  detail::TransportWrapper wrap = std::identity();
};

/// Makes it a member of a dynamic group, which asks for its rank.
void make_dynamic(Setup& worker);
/// A member of a dynamic group, which takes any free rank.
Setup dynamic_member(const std::string& name, const std::string& init_method,
                     const std::function<void(Setup&)>& configure);

/// A group in which this process is rank 0, and each other rank is a process of its own.
class ProcessCluster {
 public:
  // Functions, or lambdas that capture nothing: they also run in the other processes.
  using Configure = void (*)(Setup&);
  using Program = void (*)(Agent&);

  /// Returns once all have joined. Each other rank runs `program`, if there is one, and then serves
  /// until the group stops. A program fails the test by throwing.
  ProcessCluster(int world_size, Configure configure, Program program = nullptr);
  /// Does `finish`, and fails the test if that throws. If the test is already being left by an
  /// exception, only kills the others.
  ~ProcessCluster();

  Agent& agent() { return *agent_; }
  Process& process(int rank) { return processes_.at(rank - 1); }

  /// Returns once the process is gone. The rest may then report its loss when they stop.
  void kill(int rank);
  /// Lets workers report a loss when they stop, for a test in which one leaves early.
  void expect_loss() { loss_expected_ = true; }

  /// Stops gracefully, and throws unless that works and every process not killed exits cleanly.
  void finish();

 private:
  FreePort port_;
  std::deque<Process> processes_;
  std::optional<Agent> agent_;
  std::vector<int> killed_;
  bool loss_expected_ = false;
  bool finished_ = false;
};

/// A cluster that lives on after the test, for the next one that asks for the same. Starting any
/// other cluster ends it.
ProcessCluster& shared_cluster(int world_size, ProcessCluster::Configure configure);
/// For a test that starts agents by hand, or needs there to be none.
void end_shared_cluster();

/// A group whose agents are all in this process, connected by real sockets. Outside handlers use
/// their members, since the free functions go to whichever agent happened to start first.
class LocalCluster {
 public:
  /// `configure` runs on this thread, once for each rank. If a start fails, throws the error of the
  /// lowest such rank.
  explicit LocalCluster(int world_size, const std::function<void(Setup&)>& configure = nullptr);
  /// Like ProcessCluster's.
  ~LocalCluster();

  Agent& operator[](int rank) { return agents_.at(rank); }
  int size() const { return static_cast<int>(agents_.size()); }

  /// Runs `action` for all agents at once, each on a thread of its own, where Catch2's checks do
  /// not work. Once all have ended, throws the error of the lowest rank that had one.
  void on_each(const std::function<void(Agent&)>& action);

  /// Stops gracefully, and throws if that fails. If the test has stopped an agent itself, the rest
  /// may report its loss.
  void finish();

 private:
  FreePort port_;
  std::vector<Agent> agents_;
};

}  // namespace tensorcall::test
