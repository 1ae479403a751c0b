// Reinforcement learning across processes. One agent holds the policy. Each observer runs its own
// CartPole, and at every step asks the agent what to do and tells it what came of that.

#include <memory>
#include <string>
#include <vector>

#include <tensorcall/rpc/rpc.h>

#include "common/start.h"
#include "rl_cartpole/environment.h"
#include "rl_cartpole/flags.h"
#include "rl_cartpole/policy.h"
#include "rl_cartpole/progress.h"
#include "rl_cartpole/random_streams.h"
#include "rl_cartpole/reinforce.h"
#include "rl_cartpole/split_policy.h"

namespace rpc = tensorcall;

namespace cartpole {

// Lives on rank 0. An object behind an RRef runs one method at a time, so it needs no mutex.
class Agent {
 public:
  explicit Agent(const Flags& flags)
      : policy_(flags.split_policy ? make_split_policy(1, 2 % flags.world_size)
                                   : make_local_policy()),
        reinforce_(flags.gamma),
        trajectories_(flags.observers()) {
    for (int observer = 0; observer < flags.observers(); ++observer) {
      random_.push_back(random_stream(flags.seed, observer, Draws::Actions));
    }
  }

  std::int64_t select_action(int observer, const at::Tensor& state) {
    const std::int64_t action = sample_action(*policy_, state, random_.at(observer));
    trajectories_.at(observer).states.push_back(state);
    trajectories_.at(observer).actions.push_back(action);
    return action;
  }

  void report_reward(int observer, const Outcome& outcome) {
    trajectories_.at(observer).rewards.push_back(outcome.reward);
    trajectories_.at(observer).truncated = outcome.truncated;
  }

  Episode finish_episode() {
    const Episode episode = reinforce_.learn(*policy_, trajectories_);
    trajectories_.assign(trajectories_.size(), {});
    return episode;
  }

  void save(const std::filesystem::path& path) { policy_->save(path); }

 private:
  std::unique_ptr<Policy> policy_;
  Reinforce reinforce_;
  std::vector<Trajectory> trajectories_;
  std::vector<std::mt19937> random_;
};

// One lives on every other rank.
class Observer {
 public:
  Observer(int id, std::uint32_t seed)
      : id_(id), random_(random_stream(seed, id, Draws::StartStates)) {}

  void run_episode(const rpc::RRef<Agent>& agent) {
    Environment environment(random_);
    Outcome outcome;
    while (!outcome.terminated && !outcome.truncated) {
      const auto action = agent.rpc_sync<&Agent::select_action>(id_, environment.observe());
      outcome = environment.step(action);
      agent.rpc_sync<&Agent::report_reward>(id_, outcome);
    }
  }

 private:
  int id_;
  std::mt19937 random_;
};

// Runs on rank 0, and returns whether CartPole was solved.
bool train(const Flags& flags) {
  const rpc::RRef<Agent> agent = rpc::make_rref(std::make_shared<Agent>(flags));
  std::vector<rpc::RRef<Observer>> observers;
  observers.reserve(flags.observers());
  for (int id = 0; id < flags.observers(); ++id) {
    observers.push_back(rpc::remote<Observer>(id + 1, id, flags.seed));
  }

  Progress progress(flags);
  while (!progress.finished()) {
    std::vector<rpc::Future<void>> episodes;
    episodes.reserve(observers.size());
    for (const rpc::RRef<Observer>& observer : observers) {
      episodes.push_back(observer.rpc_async<&Observer::run_episode>(agent));
    }
    rpc::wait_all(episodes);
    progress.record(agent.with_local([](Agent& local) { return local.finish_episode(); }));
  }

  if (flags.save) {
    agent.with_local([&](Agent& local) { local.save(*flags.save); });
  }
  progress.report();
  return progress.solved();
}

}  // namespace cartpole

int main(int argc, char** argv) {
  using namespace cartpole;
  Flags flags;
  return examples::start(command_line(flags), argc, argv, [&](int rank, const auto& options) {
    rpc::Registry registry;
    registry.add<&Agent::select_action, &Agent::report_reward, &Observer::run_episode>();
    registry.add_constructor<Observer, int, std::uint32_t>();
    add_policy_layers(registry);

    const std::string name = rank == 0 ? "agent" : "observer" + std::to_string(rank);
    rpc::Agent worker = rpc::init_rpc(name, registry, options);
    const bool succeeded = rank != 0 || train(flags);
    worker.shutdown();  // Serves calls until every worker has got here.

    if (flags.traffic) {
      examples::print_traffic(name, worker);
    }
    return succeeded;
  });
}
