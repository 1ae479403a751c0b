#include <c10/util/ScopeExit.h>

#include "examples/runs.h"
#include "examples/twins.h"
#include "pipeline_parallel/model.h"
#include "support/support.h"

namespace examples::testing {
namespace {

using namespace tensorcall::test;

void use_doubles() {
  // In single precision, a ReLU that rounding flips soon parts two runs.
  torch::set_default_dtype(c10::scalarTypeToTypeMeta(torch::kDouble));
}

TEST_CASE("The pipeline's weights match one process's after 20 steps", "[examples][optimizer]") {
  const auto restore = c10::make_scope_exit(
      [dtype = torch::get_default_dtype()] { torch::set_default_dtype(dtype); });
  const ProcessCluster cluster(4, [](Setup& worker) {
    use_doubles();
    torch::set_num_threads(1);  // Four workers' idle threads would spin on the cores.
    torch::manual_seed(worker.rank);
    worker.registry.add_module<resnet::Stage, int, int>();
  });
  const auto options = torch::optim::SGDOptions(0.05).momentum(0.9);
  const rpc::Pipeline pipeline = resnet::make_pipeline(/*stages=*/3, /*micro_batches=*/3);
  const RemoteWeights remote = pipeline.parameters();
  rpc::DistributedOptimizer optimizer(remote, options);

  resnet::Stage whole(0, resnet::kBlocks);
  copy_weights(remote, whole.parameters());
  const Weights start = clones_of(whole.parameters());
  torch::optim::SGD local_optimizer(whole.parameters(), options);

  for (int step = 0; step < kComparedSteps; ++step) {
    const auto [pixels, shapes] = resnet::draw_pictures(8);
    local_optimizer.zero_grad();
    torch::cross_entropy_loss(whole.forward(pixels), shapes).backward();
    local_optimizer.step();

    const rpc::autograd::Context context;
    context.backward({torch::cross_entropy_loss(pipeline(pixels), shapes)});
    optimizer.step(context);
  }
  check_same_training(remote, whole.parameters(), start);
}

TEST_CASE("pipeline_parallel learns its shapes, and fails when cut short", "[examples]") {
  CHECK(reached_figure({PIPELINE_PROGRAM, "--micro-batches", "2"}, R"(Accuracy ([\d.]+)%)") >= 90);
  check_fails_with({PIPELINE_PROGRAM, "--world-size", "5", "--steps", "1"}, 1, "4 stages",
                   "misses");
}

}  // namespace
}  // namespace examples::testing
