// Ape-X (Horgan et al., 2018) on CartPole. Actors play, and send what they see to one replay
// buffer. Learners draw from it, share their gradients over a process group, and publish weights.
//
// The first ranks are the learners, and the rest are actors. The last one also holds the buffer.
// The networks are on the workers' devices. All that the workers send is on the CPU.

#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/rpc/process_group.h>
#include <tensorcall/rpc/rpc.h>
#include <tensorcall/train/data_parallel.h>

#include "apex_dqn/carts.h"
#include "apex_dqn/q_network.h"
#include "apex_dqn/replay.h"
#include "common/collectives.h"
#include "common/console.h"
#include "common/report.h"
#include "common/start.h"
#include "common/text.h"

namespace rpc = tensorcall;

namespace apex {

using examples::counted;
using examples::fixed;

constexpr int kCartsPerActor = 8;
constexpr std::size_t kTransitionsPerCall = 128;
constexpr int kJoinedBatchSize = 128;
constexpr double kLearningRate = 0.001;
// In updates.
constexpr int kPublishInterval = 10;
constexpr int kTargetInterval = 50;
constexpr int kTestInterval = 100;

constexpr int kTestEpisodes = 20;

struct Flags : examples::ReplicaFlags {
  int learners = 1;
  int target = 475;
  int max_updates = 30'000;
};

// What the workers have in common.
struct Shared {
  rpc::RRef<Replay> replay;
  rpc::RRef<at::Tensor> weights;  // On rank 0.
};

std::mt19937 random_stream(const Flags& flags, int rank) {
  std::seed_seq words{flags.seed, static_cast<std::uint32_t>(rank)};
  return std::mt19937(words);
}

void act(const Shared& shared, const Flags& flags, int rank) {
  const int actors = flags.world_size - flags.learners;
  std::vector<double> rates(kCartsPerActor);
  for (int cart = 0; cart < kCartsPerActor; ++cart) {
    rates[cart] =
        exploration_rate((rank - flags.learners) * kCartsPerActor + cart, actors * kCartsPerActor);
  }
  Explorers explorers(rates, random_stream(flags, rank));
  QNetwork network(flags.devices.of(rank));
  const GreedyPolicy policy = network.greedy();
  const torch::NoGradGuard no_graph;

  for (bool wanted = true; wanted;) {
    network.load_weights(shared.weights.to_here());
    std::vector<Transition> seen;
    while (seen.size() < kTransitionsPerCall) {
      explorers.step(policy, seen);
    }
    // The actor works out the first priorities, so a surprise is replayed soon.
    const at::Tensor errors = td_errors(network, network, Batch(seen, network.device()));
    wanted = shared.replay.rpc_sync<&Replay::add>(seen, to_vector(errors));
  }
}

class Learner {
 public:
  Learner(Shared shared, const c10::intrusive_ptr<c10d::Backend>& learners, c10::Device device)
      : shared_(std::move(shared)),
        batch_size_(kJoinedBatchSize / learners->getSize()),
        online_(std::make_shared<QNetwork>(device), learners),
        target_(device),
        next_sample_(shared_.replay.rpc_async<&Replay::sample>(batch_size_)) {}

  void update() {
    if (updates_ % kTargetInterval == 0) {
      target_.load_weights(online_->weights());
    }
    // The next batch is on its way while this one is learnt.
    const Sample sample =
        std::exchange(next_sample_, shared_.replay.rpc_async<&Replay::sample>(batch_size_)).get();
    const at::Tensor errors =
        td_errors(online_, target_, Batch(sample.transitions, target_.device()));
    if (priorities_sent_.valid()) {
      priorities_sent_.get();
    }
    priorities_sent_ = shared_.replay.rpc_async<&Replay::update>(sample.ids, to_vector(errors));

    optimizer_.zero_grad();
    const at::Tensor loss =
        (at::tensor(sample.weights).to(errors.device()) * errors.square()).mean();
    loss.backward();  // Averages over the learners.
    torch::nn::utils::clip_grad_norm_(online_.parameters(), 10);
    optimizer_.step();

    if (++updates_ % kPublishInterval == 0 && shared_.weights.is_owner()) {
      shared_.weights.with_local([&](at::Tensor& published) { published = online_->weights(); });
    }
  }

  double test(std::mt19937& random) {
    return mean_reward(online_->greedy(), kTestEpisodes, random);
  }
  int updates() const { return updates_; }

 private:
  Shared shared_;
  std::int64_t batch_size_;
  rpc::DistributedDataParallel<QNetwork> online_;
  QNetwork target_;
  torch::optim::Adam optimizer_{online_.parameters(), kLearningRate};
  rpc::Future<Sample> next_sample_;
  rpc::Future<void> priorities_sent_;
  int updates_ = 0;
};

// Returns false on rank 0 if the policy missed its target.
bool learn(const Shared& shared, const Flags& flags, int rank, rpc::Options options) {
  options.world_size = flags.learners;
  const auto learners = examples::join_replicas(flags, rank, options);
  const c10::Device device = flags.devices.of(rank);
  Learner learner(shared, learners, device);
  std::mt19937 random = random_stream(flags, rank);
  examples::Console console;

  std::vector reward{at::zeros({}, at::dtype(at::kDouble).device(device))};
  while (reward[0].item<double>() < flags.target && learner.updates() < flags.max_updates) {
    do {
      learner.update();
    } while (learner.updates() % kTestInterval != 0 && learner.updates() < flags.max_updates);
    if (rank == 0) {
      // One test in many passes by luck. So a pass only earns a second test, which counts.
      const double first = learner.test(random);
      reward[0].fill_(first < flags.target ? first : learner.test(random));
      console.print(
          c10::str("update ", learner.updates(), ": reward ", fixed(reward[0].item<double>(), 1)));
    }
    learners->broadcast(reward)->wait();
  }
  if (rank != 0) {
    return true;
  }

  shared.replay.rpc_sync<&Replay::close>();
  const bool solved = reward[0].item<double>() >= flags.target;
  console.print("Mean reward " + fixed(reward[0].item<double>(), 1) + " over " +
                counted(kTestEpisodes, "greedy episode") + " " +
                examples::verdict(solved, std::to_string(flags.target)) + ", after " +
                counted(learner.updates(), "update") + " on " +
                counted(shared.replay.rpc_sync<&Replay::added>(), "transition"));
  return solved;
}

bool run_worker(const Flags& flags, int rank, const rpc::Options& options) {
  rpc::Registry registry;
  registry.add<&Replay::add, &Replay::sample, &Replay::update, &Replay::close, &Replay::added>();
  const bool is_learner = rank < flags.learners;
  const std::string name = is_learner ? "learner" + std::to_string(rank)
                                      : "actor" + std::to_string(rank - flags.learners);
  rpc::Agent worker = rpc::init_rpc(name, registry, options);

  Shared mine;
  if (rank == 0) {
    examples::Console().print("Training with " + counted(flags.learners, "learner") + " and " +
                              counted(flags.world_size - flags.learners, "actor"));
    mine.weights = rpc::make_rref(QNetwork(c10::kCPU).weights());
  } else if (rank == flags.world_size - 1) {
    mine.replay = rpc::make_rref(std::make_shared<Replay>(Replay::Settings(), flags.seed));
  }
  const std::vector<Shared> all = rpc::all_gather(mine);
  const Shared shared{all.back().replay, all.front().weights};

  bool succeeded = true;
  if (is_learner) {
    succeeded = learn(shared, flags, rank, options);
  } else {
    act(shared, flags, rank);
  }
  worker.shutdown();  // Serves calls until every worker has got here.
  examples::report_traffic(flags, name, worker);
  return succeeded;
}

}  // namespace apex

int main(int argc, char** argv) {
  using namespace apex;
  Flags flags;
  flags.world_size = 3;
  examples::CommandLine line("apex_dqn",
                             "Solves CartPole with Ape-X. The first ranks learn from a replay "
                             "buffer, which all other ranks fill.",
                             flags, {.min = 2, .max = 64});
  line.add_number("--learners", flags.learners, {.min = 1}, "How many of the processes learn");
  line.add_number("--target", flags.target, {.min = 1, .max = cartpole::Environment::kMaxSteps},
                  "The mean reward to stop at");
  line.add_number("--max-updates", flags.max_updates, {.min = 1}, "Give up after this many");
  examples::add_collectives(line, flags, {"gloo", "nccl"}, "nccl needs a GPU for each learner");
  line.add_rule([&] { return flags.learners >= flags.world_size; },
                "--learners must be less than the world size, to leave a rank for an actor");
  return examples::start(std::move(line), argc, argv,
                         std::bind_front(run_worker, std::cref(flags)));
}
