// Model and data parallelism together. A table of embeddings lives on a parameter server. Over it
// are dense layers, of which every trainer has a replica. One backward pass serves both.

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/tensorcall.h>

#include "common/collectives.h"
#include "common/console.h"
#include "common/report.h"
#include "common/start.h"
#include "common/text.h"
#include "hybrid_parallel/baskets.h"

namespace rpc = tensorcall;

namespace baskets {

using examples::counted;
using examples::fixed;

constexpr std::int64_t kWidth = 16;
constexpr int kBatchSize = 64;
constexpr int kTestBaskets = 2000;
constexpr double kTargetPercent = 90;

struct Flags : examples::ReplicaFlags {
  int steps = 300;
};

// Lives on the server. Its gradient is sparse: a step touches only the rows that were looked up.
class Table : public torch::nn::Module {
 public:
  Table() { torch::nn::init::normal_(rows_->weight, 0, 0.1); }

  at::Tensor forward(at::Tensor items) { return rows_(items).mean(1); }

 private:
  torch::nn::Embedding rows_ = register_module(
      "rows", torch::nn::Embedding(torch::nn::EmbeddingOptions(kItems, kWidth).sparse(true)));
};

using RemoteTable = rpc::RemoteModule<Table>;

torch::nn::Sequential make_dense_layers(c10::Device device) {
  using torch::nn::Linear;
  torch::nn::Sequential layers(Linear(kWidth, 32), torch::nn::ReLU(), Linear(32, kShoppers));
  layers->to(device);
  return layers;
}

// Runs on every trainer, and returns the percentage of new baskets that the model gets right.
double train(const RemoteTable& table, const c10::intrusive_ptr<c10d::Backend>& trainers,
             const Flags& flags) {
  const c10::Device device = flags.devices.of(trainers->getRank());
  const rpc::DistributedDataParallel dense(make_dense_layers(device), trainers);
  std::vector<rpc::RRef<at::Tensor>> dense_parameters;
  for (const at::Tensor& parameter : dense.parameters()) {
    dense_parameters.push_back(rpc::make_rref(parameter));
  }
  rpc::DistributedOptimizer dense_optimizer(dense_parameters, torch::optim::AdamOptions(0.005));
  // Every trainer steps the one table by its own gradient. A row is seldom used, so steps are long.
  rpc::DistributedOptimizer table_optimizer(table.parameters(), torch::optim::SGDOptions(20));

  examples::Console console;
  for (int step = 1; step <= flags.steps; ++step) {
    const Baskets batch = draw_baskets(kBatchSize, device);
    const rpc::autograd::Context context;
    const at::Tensor loss = torch::cross_entropy_loss(dense(table(batch.items)), batch.shoppers);
    context.backward({loss});  // Averages the dense layers' gradients, and only those.
    dense_optimizer.step(context);
    table_optimizer.step(context);

    if (step % 50 == 0 && trainers->getRank() == 0) {
      console.print("step " + std::to_string(step) + ": loss " + fixed(loss.item<double>(), 3));
    }
  }

  trainers->barrier()->wait();  // The table has had everyone's last step.
  const torch::NoGradGuard no_graph;
  const Baskets test = draw_baskets(kTestBaskets, device);
  return 100 * dense(table(test.items)).argmax(1).eq(test.shoppers).sum().item<double>() /
         kTestBaskets;
}

bool run_worker(const Flags& flags, int rank, rpc::Options options) {
  // The server is the last rank, so the trainers keep their ranks in a group of their own.
  const int trainer_count = flags.world_size - 1;
  const bool is_server = rank == trainer_count;
  const std::string name = is_server ? "server" : "trainer" + std::to_string(rank);
  examples::seed_for_rank(flags.seed, rank);  // Each trainer draws its own baskets.
  if (!is_server) {  // Rows and their gradients go between this device and the server's.
    options.set_device_map("server", flags.devices.map(rank, trainer_count));
  }

  rpc::Registry registry;
  registry.add_module<Table>();
  rpc::Agent worker = rpc::init_rpc(name, registry, options);
  // The server makes the table, and everyone gets a handle to it.
  using Offer = std::vector<RemoteTable>;
  const rpc::Placement host("server", flags.devices.of(trainer_count));
  const RemoteTable table =
      rpc::all_gather(is_server ? Offer{RemoteTable(host)} : Offer()).back().at(0);

  bool learned = true;
  if (!is_server) {
    rpc::Options trainers = options;
    trainers.world_size = trainer_count;
    examples::Console console;
    if (rank == 0) {
      console.print("Training with " + counted(trainer_count, "trainer") + " and one table server");
    }
    const double percent = train(table, examples::join_replicas(flags, rank, trainers), flags);
    if (rank == 0) {
      learned = percent >= kTargetPercent;
      console.print("Accuracy " + fixed(percent, 1) + "% " +
                    examples::percent_verdict(learned, kTargetPercent));
    }
  }
  worker.shutdown();  // Serves calls until every worker has got here.
  examples::report_traffic(flags, name, worker);
  return learned;
}

}  // namespace baskets

int main(int argc, char** argv) {
  using namespace baskets;
  Flags flags;
  flags.world_size = 3;
  examples::CommandLine line("hybrid_parallel",
                             "Trains a table of embeddings on the last rank, under dense layers "
                             "that all other ranks replicate.",
                             flags, {.min = 2, .max = 64});
  line.add_number("--steps", flags.steps, {.min = 1}, "Batches for each trainer");
  examples::add_collectives(line, flags, {"gloo", "nccl"}, "nccl needs a GPU for each trainer");
  return examples::start(std::move(line), argc, argv,
                         std::bind_front(run_worker, std::cref(flags)));
}
