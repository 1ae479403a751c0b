// Trains the agent of roles.h, which lives on rank 0, with an observer on every other rank.

#include <memory>
#include <string>
#include <vector>

#include <tensorcall/launch/launch.h>

#include "common/report.h"
#include "common/start.h"
#include "rl_cartpole/elastic.h"
#include "rl_cartpole/progress.h"
#include "rl_cartpole/roles.h"

namespace cartpole {
namespace {

// Runs on rank 0, and returns whether CartPole was solved.
bool train(const Flags& flags) {
  const rpc::RRef<Agent> agent = rpc::make_rref(std::make_shared<Agent>(flags));
  std::vector<rpc::RRef<Observer>> observers;
  observers.reserve(flags.observers());
  for (int id = 0; id < flags.observers(); ++id) {
    observers.push_back(rpc::remote<Observer>(id + 1, id, flags.seed, flags.batch));
    agent.with_local([&](Agent& local) { local.add_observer(id); });
  }

  Progress progress(flags);
  while (!progress.finished()) {
    std::vector<rpc::Future<void>> episodes;
    episodes.reserve(observers.size());
    for (const rpc::RRef<Observer>& observer : observers) {
      episodes.push_back(observer.rpc_async<&Observer::run_episode>(agent));
    }
    rpc::wait_all(episodes);
    progress.record(agent.with_local(&Agent::finish_episode));
  }

  agent.with_local(&Agent::save_if_asked);
  progress.report();
  return progress.solved();
}

}  // namespace
}  // namespace cartpole

int main(int argc, char** argv) {
  using namespace cartpole;
  Flags flags;
  const auto work = [&](int rank, rpc::Options options) {
    rpc::Registry registry;
    registry.add<&Agent::select_action, &Agent::select_action_in_batch, &Agent::report_rewards>();
    registry.add_constructor<Observer, int, std::uint32_t, bool>().add<&Observer::run_episode>();
    add_policy_layers(registry);

    if (flags.lead || (flags.elastic && rank == 0 && !flags.join)) {
      return lead_elastic_run(flags, registry);
    }
    if (flags.join || flags.elastic) {
      join_elastic_run(flags, registry);
      return true;
    }

    if (rank == 0 && flags.split_policy) {  // States and actions stay on the CPU, and need no map.
      for (const int host : {1, flags.output_rank()}) {
        options.set_device_map(host, flags.devices.map(rank, host));
      }
    }

    const std::string name = rank == 0 ? "agent" : "observer" + std::to_string(rank);
    rpc::Agent worker = rpc::init_rpc(name, registry, options);
    const bool succeeded = rank != 0 || train(flags);
    worker.shutdown();  // Serves calls until every worker has got here.
    examples::report_traffic(flags, name, worker);
    return succeeded;
  };
  const auto spawn = [&] {
    const rpc::LaunchOptions job{.nproc_per_node = flags.world_size, .elastic = flags.elastic};
    return flags.lead || flags.join ? std::nullopt : rpc::spawn_workers(job, argv);
  };
  return examples::start(command_line(flags), argc, argv, work, spawn);
}
