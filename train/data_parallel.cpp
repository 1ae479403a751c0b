#include <torch/csrc/autograd/graph_task.h>

#include <tensorcall/train/data_parallel.h>
#include <tensorcall/train/ddp/replica.h>

namespace tensorcall {
namespace detail {
namespace {

using torch::autograd::variable_list;

class OutputHook final : public torch::autograd::FunctionPreHook {
 public:
  explicit OutputHook(std::weak_ptr<Replica> replica) : replica_(std::move(replica)) {}

  variable_list operator()(const variable_list& gradients) override {
    // A pass for chosen inputs, such as torch::autograd::grad's, may leave the parameters alone.
    const auto* chosen = torch::autograd::get_current_graph_task_exec_info();
    if (const auto replica = replica_.lock(); replica && (chosen == nullptr || chosen->empty())) {
      replica->on_node(std::nullopt);
    }
    return gradients;
  }

 private:
  std::weak_ptr<Replica> replica_;
};

}  // namespace

std::shared_ptr<Replica> make_replica(std::shared_ptr<const torch::nn::Module> module,
                                      c10::intrusive_ptr<c10d::Backend> group,
                                      const DataParallelOptions& options) {
  if (module == nullptr) {
    throw UsageError("DistributedDataParallel was given an empty module");
  }
  auto replica = std::make_shared<Replica>(std::move(module), std::move(group), options);
  replica->start();
  return replica;
}

void before_forward(Replica& replica) {
  if (c10::GradMode::is_enabled()) {
    replica.watch_parameters();
  }
}

void watch_output(Replica& replica, const at::Tensor& output) {
  if (output.defined() && output.grad_fn()) {
    output.grad_fn()->add_pre_hook(std::make_unique<OutputHook>(replica.weak_from_this()));
  }
}

void join_replicas(Replica& replica, const std::function<void()>& step) {
  replica.join(step);
}

}  // namespace detail

NoSyncGuard::NoSyncGuard(std::shared_ptr<detail::Replica> replica) : replica_(std::move(replica)) {
  ++replica_->pauses;
}

NoSyncGuard::~NoSyncGuard() {
  --replica_->pauses;
}

}  // namespace tensorcall
