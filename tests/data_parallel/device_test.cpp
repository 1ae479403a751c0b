// DistributedDataParallel on the simulated device.

#include <atomic>

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <tensorcall/autograd/autograd.h>
#include <tensorcall/train/data_parallel.h>

#include "autograd/checkpoint.h"
#include "late_device/late_device.h"
#include "support/cluster.h"

namespace tensorcall::test {
namespace {

/// A group of one rank, for tensors on any device.
class Alone final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  Alone() : Backend(0, 1) {}

  WorkPtr allreduce(std::vector<at::Tensor>& /*tensors*/,
                    const c10d::AllreduceOptions& /*options*/) override {
    return c10::make_intrusive<Done>();
  }
  WorkPtr broadcast(std::vector<at::Tensor>& /*tensors*/,
                    const c10d::BroadcastOptions& /*options*/) override {
    return c10::make_intrusive<Done>();
  }
  WorkPtr allgather(std::vector<std::vector<at::Tensor>>& outputs, std::vector<at::Tensor>& inputs,
                    const c10d::AllgatherOptions& /*options*/) override {
    outputs[0][0].copy_(inputs[0]);
    return c10::make_intrusive<Done>();
  }

 private:
  struct Done final : c10d::Work {
    bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
  };
};

std::atomic<int> stream_waits = 0;

/// Counts the operations for which CUDA makes the thread wait for the stream: reading a number,
/// and a copy to or from the host, unless it is asynchronous and the host's memory is pinned.
std::unique_ptr<at::ObserverContext> count_wait(const at::RecordFunction& operation) {
  const std::string_view name = operation.name();
  const auto inputs = operation.inputs();
  if (name == "aten::_local_scalar_dense" && !inputs[0].toTensor().is_cpu()) {
    ++stream_waits;
  } else if (name == "aten::copy_") {
    const at::Tensor& to = inputs[0].toTensor();
    const at::Tensor& from = inputs[1].toTensor();
    if (to.is_cpu() != from.is_cpu() &&
        !(inputs[2].toBool() && (to.is_cpu() ? to : from).is_pinned())) {
      ++stream_waits;
    }
  }
  return nullptr;
}

struct Scaler : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) const { return x * weight; }

  at::Tensor weight = register_parameter("weight", torch::ones({3}));
  at::Tensor count = register_buffer("count", torch::zeros({1}));
};

TEST_CASE("A step on a device waits for its stream only once", "[data_parallel]") {
  late::install();
  const auto options =
      at::TensorOptions(c10::Device(c10::kPrivateUse1, 0)).dtype(GENERATE(at::kFloat, at::kDouble));
  const auto model = std::make_shared<Scaler>();
  model->to(options.device(), options.dtype().toScalarType());
  const DistributedDataParallel ddp(model, c10::make_intrusive<Alone>());
  const at::Tensor x = at::full({3}, 2, options);
  ddp(x).backward(x);  // The first pass plans the buckets.

  stream_waits = 0;
  const auto counter = at::addThreadLocalCallback(
      at::RecordFunctionCallback(count_wait).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  ddp(x).backward(x);
  at::removeCallback(counter);

  CHECK(stream_waits == 1);
  CHECK(model->weight.grad().cpu().eq(8).all().item<bool>());
  CHECK(late::reused_blocks() == 0);
}

TEST_CASE("A context gets the average for a layer that is checkpointed on a side stream",
          "[data_parallel][device_training]") {
  late::install();
  const c10::Device device(c10::kPrivateUse1, 0);
  LocalCluster worker(1);
  const c10::StreamGuard aside(
      c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
  const auto model = std::make_shared<Scaler>();
  model->to(device);
  const DistributedDataParallel ddp(model, c10::make_intrusive<Alone>());
  const at::Tensor x = at::full({3}, 2.0, at::TensorOptions(device)).requires_grad_();

  const autograd::Context context(worker[0]);
  context.backward({checkpoint(x, [&](const at::Tensor& y) { return 3 * ddp(y); }).sum()});
  CHECK(autograd::gradient(context.id(), x).cpu().equal(at::full({3}, 3.0)));
  CHECK(autograd::gradient(context.id(), model->weight).cpu().equal(at::full({3}, 6.0)));
  CHECK_FALSE(model->weight.grad().defined());
  CHECK(late::reused_blocks() == 0);
}

}  // namespace
}  // namespace tensorcall::test
