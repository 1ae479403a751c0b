// A parameter server. Rank 0 holds the one model. In each round every trainer sends it the gradient
// of a batch of its own, and gets the new weights once all have done so.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/rpc/rpc.h>

#include "common/console.h"
#include "common/report.h"
#include "common/start.h"
#include "common/text.h"
#include "parameter_server/spirals.h"

namespace rpc = tensorcall;

namespace spirals {

using examples::counted;
using examples::fixed;
using Tensors = std::vector<at::Tensor>;

constexpr int kBatchSize = 64;
constexpr int kTestPoints = 2000;
constexpr double kTargetPercent = 95;

struct Flags : examples::CommonFlags {
  int rounds = 400;
};

// Lives on rank 0. An object behind an RRef runs one method at a time, so it needs no mutex.
class Server {
 public:
  Server(int trainers, c10::Device device) : trainers_(trainers), device_(device) {}

  Tensors weights() const {
    Tensors copies;
    for (const at::Tensor& weight : network_->parameters()) {
      copies.push_back(weight.detach().clone());
    }
    return copies;
  }

  // A deferred handler. It returns at once, which frees the thread and lets the next trainer in.
  // The caller sees an ordinary call, which ends when the future has its value.
  rpc::Future<Tensors> update(int trainer, Tensors gradients) {
    gradients_[trainer] = std::move(gradients);
    rpc::Future<Tensors> next_weights = round_.get_future();
    if (std::ssize(gradients_) == trainers_) {
      step_on_mean_gradient();
      std::exchange(round_, {}).set_value(weights());  // Answers every trainer.
    }
    return next_weights;
  }

  double percent_correct() {
    const torch::NoGradGuard no_graph;
    const Points test = draw_points(kTestPoints, device_);
    const at::Tensor right = network_->forward(test.positions).argmax(1).eq(test.arms);
    return 100 * right.sum().item<double>() / kTestPoints;
  }

  int updates() const { return updates_; }

 private:
  void step_on_mean_gradient() {
    const Tensors weights = network_->parameters();
    for (std::size_t i = 0; i < weights.size(); ++i) {
      // In the trainers' order, so that the order of arrival does not change the rounding.
      Tensors parts;
      for (const auto& [trainer, gradients] : gradients_) {
        parts.push_back(gradients.at(i));
      }
      weights[i].mutable_grad() = torch::stack(parts).mean(0);
    }
    optimizer_.step();
    gradients_.clear();
    if (++updates_ % 50 == 0) {
      console_.print("round " + std::to_string(updates_) + ": accuracy " +
                     fixed(percent_correct(), 1) + "%");
    }
  }

  int trainers_;
  c10::Device device_;
  torch::nn::Sequential network_ = make_network(device_);
  torch::optim::Adam optimizer_{network_->parameters(), 0.01};
  std::map<int, Tensors> gradients_;
  rpc::Promise<Tensors> round_;
  int updates_ = 0;
  examples::Console console_;
};

// Runs on every other rank.
void run_trainer(const rpc::RRef<Server>& server, int rounds, std::uint32_t seed,
                 c10::Device device) {
  const int rank = rpc::get_worker_info().rank;
  examples::seed_for_rank(seed, rank);  // Each trainer draws its own points.
  torch::nn::Sequential replica = make_network(device);
  const Tensors parameters = replica->parameters();

  Tensors weights = server.rpc_sync<&Server::weights>();
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      parameters[i].set_data(weights.at(i));
    }
    const Points batch = draw_points(kBatchSize, device);
    const at::Tensor loss =
        torch::cross_entropy_loss(replica->forward(batch.positions), batch.arms);
    weights = server.rpc_sync<&Server::update>(rank, torch::autograd::grad({loss}, parameters));
  }
}

// Runs on rank 0, and returns whether the model reached its target.
bool train(const Flags& flags) {
  const int trainers = flags.world_size - 1;
  examples::Console console;
  console.print("Training one model with " + counted(trainers, "trainer"));

  const rpc::RRef<Server> server =
      rpc::make_rref(std::make_shared<Server>(trainers, flags.devices.of(0)));
  std::vector<rpc::Future<void>> runs;
  for (int rank = 1; rank <= trainers; ++rank) {
    // A timeout of zero is unlimited, and this call lasts as long as the training does.
    const rpc::Target trainer(rank, rpc::Duration::zero());
    runs.push_back(rpc::rpc_async<&run_trainer>(trainer, server, flags.rounds, flags.seed,
                                                flags.devices.of(rank)));
  }
  rpc::wait_all(runs);

  const double percent = server.with_local(&Server::percent_correct);
  const bool learned = percent >= kTargetPercent;
  console.print("Accuracy " + fixed(percent, 1) + "% after " +
                counted(server.with_local(&Server::updates), "update") + " " +
                examples::percent_verdict(learned, kTargetPercent));
  return learned;
}

bool run_worker(const Flags& flags, int rank, rpc::Options options) {
  if (rank != 0) {  // Gradients go from this device to the server's, and weights come back.
    options.set_device_map(0, flags.devices.map(rank, 0));
  }

  rpc::Registry registry;
  registry.add<&Server::weights, &Server::update, &run_trainer>();
  const std::string name = rank == 0 ? "server" : "trainer" + std::to_string(rank);
  rpc::Agent worker = rpc::init_rpc(name, registry, options);
  const bool succeeded = rank != 0 || train(flags);
  worker.shutdown();  // Serves calls until every worker has got here.
  examples::report_traffic(flags, name, worker);
  return succeeded;
}

}  // namespace spirals

int main(int argc, char** argv) {
  using namespace spirals;
  Flags flags;
  flags.world_size = 3;
  examples::CommandLine line("parameter_server",
                             "Trains one model to tell three spirals apart. Rank 0 holds it, and "
                             "every other rank is a trainer that sends it gradients.",
                             flags, {.min = 2, .max = 256});
  line.add_number("--rounds", flags.rounds, {.min = 1}, "Updates, each from all trainers' batches");
  return examples::start(std::move(line), argc, argv,
                         std::bind_front(run_worker, std::cref(flags)));
}
