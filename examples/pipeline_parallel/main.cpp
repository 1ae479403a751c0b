// Pipeline parallelism: trains the network of model.h. Rank 0 drives and holds no weights. While
// one stage works on a micro-batch, the stage before it is already on the next.

#include <functional>
#include <string>

#include "common/console.h"
#include "common/report.h"
#include "common/start.h"
#include "common/text.h"
#include "pipeline_parallel/model.h"
#include "pipeline_parallel/shapes.h"

namespace resnet {

using examples::counted;
using examples::fixed;

constexpr int kBatchSize = 32;
constexpr int kTestPictures = 1000;
constexpr double kTargetPercent = 90;

struct Flags : examples::CommonFlags {
  int steps = 200;
  int micro_batches = 4;
};

double train_step(const rpc::Pipeline& network, rpc::DistributedOptimizer& optimizer) {
  const Pictures batch = draw_pictures(kBatchSize);
  const rpc::autograd::Context context;
  // Only the pictures leave this worker, and only the scores come back.
  const at::Tensor loss = torch::cross_entropy_loss(network(batch.pixels), batch.shapes);
  context.backward({loss});
  optimizer.step(context);
  return loss.item<double>();
}

double percent_correct(const rpc::Pipeline& network) {
  const torch::NoGradGuard no_graph;
  network.eval();
  const Pictures test = draw_pictures(kTestPictures);
  return 100 * network(test.pixels).argmax(1).eq(test.shapes).sum().item<double>() / kTestPictures;
}

// Runs on rank 0, and returns whether the network reached its target.
bool train(const Flags& flags) {
  const int stages = flags.world_size - 1;
  const rpc::Pipeline network = make_pipeline(stages, flags.micro_batches, flags.devices);
  rpc::DistributedOptimizer optimizer(network.parameters(), torch::optim::AdamOptions());
  optimizer.set_schedule(rpc::cosine_decay(0.01, flags.steps, /*warm_up=*/flags.steps / 10));

  examples::Console console;
  console.print("Training " + counted(kBlocks, "residual block") + " in " +
                counted(stages, "stage"));
  for (int step = 1; step <= flags.steps; ++step) {
    const double loss = train_step(network, optimizer);
    if (step % 25 == 0) {
      console.print("step " + std::to_string(step) + ": loss " + fixed(loss, 3));
    }
  }

  const double percent = percent_correct(network);
  const bool learned = percent >= kTargetPercent;
  console.print("Accuracy " + fixed(percent, 1) + "% on new pictures " +
                examples::percent_verdict(learned, kTargetPercent));
  return learned;
}

bool run_worker(const Flags& flags, int rank, rpc::Options options) {
  // A stage hands its output from its device to the next one's. The driver has no map, so its
  // pictures and scores are on the CPU.
  if (rank != 0 && rank + 1 < flags.world_size) {
    options.set_device_map(rank + 1, flags.devices.map(rank, rank + 1));
  }

  rpc::Registry registry;
  registry.add_module<Stage, int, int>();
  const std::string name = rank == 0 ? "driver" : "stage" + std::to_string(rank);
  rpc::Agent worker = rpc::init_rpc(name, registry, options);
  const bool succeeded = rank != 0 || train(flags);
  worker.shutdown();  // Serves calls until every worker has got here.
  examples::report_traffic(flags, name, worker);
  return succeeded;
}

}  // namespace resnet

int main(int argc, char** argv) {
  using namespace resnet;
  Flags flags;
  flags.world_size = 3;
  examples::CommandLine line("pipeline_parallel",
                             "Trains a residual network to tell shapes apart. Rank 0 drives, and "
                             "every other rank is a stage of the pipeline.",
                             flags, {.min = 3, .max = 1 + kBlocks});
  line.add_number("--steps", flags.steps, {.min = 1}, "Batches to train on");
  line.add_number("--micro-batches", flags.micro_batches, {.min = 1, .max = kBatchSize},
                  "Pieces that each batch is cut into");
  return examples::start(std::move(line), argc, argv,
                         std::bind_front(run_worker, std::cref(flags)));
}
