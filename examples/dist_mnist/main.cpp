// Data parallelism, with no agent. Every rank has a replica of one convolutional network, and
// trains it on its own share of the images.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <torch/torch.h>

#include <tensorcall/rpc/process_group.h>
#include <tensorcall/train/data_parallel.h>

#include "common/collectives.h"
#include "common/console.h"
#include "common/report.h"
#include "common/start.h"
#include "common/text.h"
#include "dist_mnist/data.h"

namespace rpc = tensorcall;

namespace mnist {

using examples::counted;
using examples::fixed;
using Group = c10::intrusive_ptr<c10d::Backend>;
using Replica = rpc::DistributedDataParallel<torch::nn::Sequential>;

constexpr int kJoinedBatchSize = 64;
constexpr double kLearningRate = 0.004;
constexpr double kTargetPercent = 85;

struct Flags : examples::ReplicaFlags {
  std::optional<std::filesystem::path> data;
  bool generated = false;
  std::string init_method = "env://";
  int epochs = 1;
};

torch::nn::Sequential make_network() {
  using namespace torch::nn;
  return Sequential(Conv2d(1, 16, 5), MaxPool2d(2), ReLU(), Conv2d(16, 32, 5), MaxPool2d(2), ReLU(),
                    Flatten(), Linear(32 * 4 * 4, 64), ReLU(), Linear(64, kClasses));
}

at::Tensor as_input(const at::Tensor& pixels) {
  return pixels.unsqueeze(1) / 128.0 - 0.5;
}

void train(const Replica& replica, const Group& group, const Images& images, const Flags& flags) {
  torch::optim::Adam optimizer(replica.parameters(), kLearningRate);
  // All ranks shuffle alike, and each takes its own part. The parts are padded to one length.
  torch::data::samplers::DistributedRandomSampler sampler(images.count(), group->getSize(),
                                                          group->getRank());
  const int batch_size = kJoinedBatchSize / group->getSize();
  const std::int64_t share = (images.count() + group->getSize() - 1) / group->getSize();
  const std::int64_t steps = flags.epochs * ((share + batch_size - 1) / batch_size);

  examples::Console console;
  std::int64_t step = 0;
  for (int epoch = 0; epoch < flags.epochs; ++epoch) {
    sampler.set_epoch(std::size_t{flags.seed} * flags.epochs + epoch);
    sampler.reset(std::nullopt);
    while (const auto indices = sampler.next(batch_size)) {
      const at::Tensor batch =
          at::tensor(std::vector<std::int64_t>(indices->begin(), indices->end()))
              .to(images.labels.device());
      const at::Tensor scores = replica.forward(as_input(images.pixels.index_select(0, batch)));
      const at::Tensor loss =
          torch::cross_entropy_loss(scores, images.labels.index_select(0, batch));
      optimizer.zero_grad();
      loss.backward();  // Returns with the average of all ranks' gradients.
      const double left = 1 - static_cast<double>(step) / static_cast<double>(steps);
      optimizer.param_groups()[0].options().set_lr(kLearningRate * left);
      optimizer.step();

      if (++step % 100 == 0 && group->getRank() == 0) {
        console.print(
            c10::str("step ", step, " of ", steps, ": loss ", fixed(loss.item<double>(), 3)));
      }
    }
  }
}

// Each rank marks a part of the images, and the group adds up the marks.
double percent_correct(const Replica& replica, const Group& group, const Images& images) {
  const torch::NoGradGuard no_graph;
  const at::Tensor share = at::arange(images.count(), images.labels.options())
                               .tensor_split(group->getSize())[group->getRank()];
  std::vector correct{at::zeros({1}, images.labels.options())};
  for (std::int64_t first = 0; first < share.size(0); first += kJoinedBatchSize) {
    const at::Tensor batch = share.slice(0, first, first + kJoinedBatchSize);
    const at::Tensor scores = replica.forward(as_input(images.pixels.index_select(0, batch)));
    correct[0] += scores.argmax(1).eq(images.labels.index_select(0, batch)).sum();
  }
  group->allreduce(correct)->wait();
  return 100 * correct[0].item<double>() / static_cast<double>(images.count());
}

bool run_worker(const Flags& flags, int rank, rpc::Options options) {
  const Data data = flags.generated ? generate_data() : find_data(flags.data);
  options.init_method = flags.init_method;
  const Group group = examples::join_replicas(flags, rank, options);
  examples::Console console;
  if (rank == 0) {
    console.print("Training " + counted(group->getSize(), "replica") + " over " +
                  group->getBackendName() + ", on " + counted(data.training.count(), "image") +
                  " from " + data.source);
  }

  const c10::Device device = flags.devices.of(rank);
  torch::nn::Sequential network = make_network();
  network->to(device);  // Before it is wrapped.
  const Replica replica(network, group);
  train(replica, group, data.training.to(device), flags);

  const double percent = percent_correct(replica, group, data.test.to(device));
  const bool learned = percent >= kTargetPercent;
  if (rank == 0) {
    console.print("Accuracy " + fixed(percent, 1) + "% on " +
                  counted(data.test.count(), "test image") + " " +
                  examples::percent_verdict(learned, kTargetPercent));
  }
  return learned || rank != 0;
}

}  // namespace mnist

int main(int argc, char** argv) {
  using namespace mnist;
  Flags flags;
  examples::CommandLine line("dist_mnist",
                             "Trains a convolutional network on MNIST or images like it, with a "
                             "replica on every rank.",
                             flags, {.min = 1, .max = kJoinedBatchSize});
  line.add_folder("--data", flags.data,
                  "Holds the IDX files. Default: Debian's Fashion-MNIST, or else generated images");
  line.add_switch("--generated", flags.generated, "Use generated images, whatever is installed");
  examples::add_collectives(line, flags, {"gloo", "mpi", "nccl"},
                            "For mpi, start it with mpirun. nccl needs a GPU for each rank");
  line.add_text("--init-method", flags.init_method, {},
                "Where Gloo's ranks meet: env://, tcp://HOST:PORT or file:///PATH");
  line.add_number("--epochs", flags.epochs, {.min = 1}, "Passes over the training images");
  line.forbid_together("--data", "--generated");
  line.add_rule([&] { return flags.traffic; },
                "--traffic counts calls, and this example makes none");
  return examples::start(std::move(line), argc, argv,
                         std::bind_front(run_worker, std::cref(flags)));
}
