#include "support/cluster.h"

#include <algorithm>
#include <memory>

#include <catch2/catch_test_macros.hpp>

#include <tensorcall/agent/runtime/runtime.h>

#include "support/patience.h"
#include "support/threads.h"

namespace tensorcall::test {
namespace {

constexpr int kExitAfterLoss = 3;

int run_worker(const Process::Arguments& arguments) {
  Setup setup(std::stoi(arguments[0]), std::stoi(arguments[1]), arguments[2]);
  function_from_text<ProcessCluster::Configure>(arguments[3])(setup);
  Agent agent = setup.start();
  if (const auto program = function_from_text<ProcessCluster::Program>(arguments[4])) {
    program(agent);
  }
  try {
    agent.shutdown();
  } catch (const PeerLostError&) {
    return kExitAfterLoss;
  }
  return 0;
}

void stop_gracefully(Agent& agent, bool loss_expected) {
  try {
    agent.shutdown(kPatience);
  } catch (const PeerLostError&) {
    if (!loss_expected) {
      throw;
    }
  }
}

template <class Cluster>
void finish_or_fail_test(Cluster& cluster) {
  try {
    if (std::uncaught_exceptions() == 0) {
      cluster.finish();
    }
  } catch (const std::exception& error) {
    FAIL_CHECK("the group did not end well: " << error.what());
  }
}

struct SharedCluster {
  std::unique_ptr<ProcessCluster> cluster;
  int world_size = 0;
  ProcessCluster::Configure configure = nullptr;
} shared;

}  // namespace

Setup::Setup(int own_rank, int world_size, const std::string& init_method)
    : rank(own_rank), name("worker" + std::to_string(own_rank)) {
  options.rank = rank;
  options.world_size = world_size;
  options.init_method = init_method;
  options.startup_timeout = 2 * kPatience;
}

void make_dynamic(Setup& worker) {
  worker.options.dynamic = true;
  worker.options.world_size.reset();
}

Setup dynamic_member(const std::string& name, const std::string& init_method,
                     const std::function<void(Setup&)>& configure) {
  Setup setup(0, 0, init_method);
  setup.name = name;
  make_dynamic(setup);
  setup.options.rank.reset();
  configure(setup);
  return setup;
}

ProcessCluster::ProcessCluster(int world_size, Configure configure, Program program) {
  end_shared_cluster();
  for (int rank = 1; rank < world_size; ++rank) {
    processes_.emplace_back(
        run_worker,
        Process::Arguments{std::to_string(rank), std::to_string(world_size), port_.init_method(),
                           function_to_text(configure), function_to_text(program)});
  }
  Setup setup(0, world_size, port_.init_method());
  configure(setup);
  agent_.emplace(setup.start());
}

ProcessCluster::~ProcessCluster() {
  finish_or_fail_test(*this);
}

void ProcessCluster::kill(int rank) {
  process(rank).kill();
  killed_.push_back(rank);
  expect_loss();
}

void ProcessCluster::finish() {
  if (std::exchange(finished_, true)) {
    return;
  }
  stop_gracefully(agent(), loss_expected_);
  for (int rank = 1; rank <= std::ssize(processes_); ++rank) {
    const int code = process(rank).wait();
    if (code != 0 && !(code == kExitAfterLoss && loss_expected_) &&
        std::ranges::count(killed_, rank) == 0) {
      throw std::runtime_error("rank " + std::to_string(rank) + " exited with code " +
                               std::to_string(code) +
                               (code == kExitAfterLoss ? ", having lost a peer" : ""));
    }
  }
}

ProcessCluster& shared_cluster(int world_size, ProcessCluster::Configure configure) {
  if (shared.world_size != world_size || shared.configure != configure) {
    shared = {std::make_unique<ProcessCluster>(world_size, configure), world_size, configure};
  }
  return *shared.cluster;
}

void end_shared_cluster() {
  if (const auto cluster = std::exchange(shared, {}).cluster) {
    cluster->finish();
  }
}

LocalCluster::LocalCluster(int world_size, const std::function<void(Setup&)>& configure) {
  end_shared_cluster();
  std::deque<Setup> setups;
  for (int rank = 0; rank < world_size; ++rank) {
    Setup& setup = setups.emplace_back(rank, world_size, port_.init_method());
    if (configure) {
      configure(setup);
    }
  }
  std::vector<std::optional<Agent>> started(world_size);
  in_parallel(world_size, [&](int rank) { started[rank].emplace(setups[rank].start()); });
  for (auto& agent : started) {
    agents_.push_back(std::move(*agent));
  }
}

LocalCluster::~LocalCluster() {
  finish_or_fail_test(*this);
}

void LocalCluster::on_each(const std::function<void(Agent&)>& action) {
  in_parallel(size(), [&](int rank) { action(agents_[rank]); });
}

void LocalCluster::finish() {
  const bool loss_expected =
      std::ranges::any_of(agents_, [](const Agent& agent) { return agent.core()->stopped(); });
  on_each([&](Agent& agent) { stop_gracefully(agent, loss_expected); });
}

}  // namespace tensorcall::test
