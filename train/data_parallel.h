#pragma once

#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tensorcall/agent/typed/tensors_within.h>
#include <tensorcall/train/ddp/data_parallel_options.h>
#include <tensorcall/train/modules/module_type.h>

namespace tensorcall {
namespace detail {

class Replica;

std::shared_ptr<Replica> make_replica(std::shared_ptr<const torch::nn::Module> module,
                                      c10::intrusive_ptr<c10d::Backend> group,
                                      const DataParallelOptions& options);
void before_forward(Replica& replica);
/// Makes a backward pass through `output` average gradients, even if it reaches no parameter.
void watch_output(Replica& replica, const at::Tensor& output);
void join_replicas(Replica& replica, const std::function<void()>& step);

template <class T>
void watch_outputs(Replica& replica, T& output) {
  std::vector<at::Tensor*> tensors;
  find_tensors(output, tensors);
  for (const at::Tensor* tensor : tensors) {
    watch_output(replica, *tensor);
  }
}

}  // namespace detail

/// While one of these lives, a replica's backward passes only add to its own gradients.
class [[nodiscard]] NoSyncGuard {
 public:
  explicit NoSyncGuard(std::shared_ptr<detail::Replica> replica);
  NoSyncGuard(const NoSyncGuard&) = delete;
  NoSyncGuard& operator=(const NoSyncGuard&) = delete;
  ~NoSyncGuard();

 private:
  std::shared_ptr<detail::Replica> replica_;
};

/// One of several replicas of a model, each on a rank of a process group and with batches of its
/// own. When a backward pass returns, the model's gradients are their average over the replicas:
/// in `grad()`, or in the autograd context that ran the pass. It needs no agent.
///
///     DistributedDataParallel ddp(model, init_process_group());
///     loss_of(ddp.forward(batch)).backward();
///     optimizer.step();
///
/// `M` is a torch::nn module, or a holder such as torch::nn::Sequential. The constructor, backward
/// passes and `join` are collectives, which all ranks must make in the same order; `forward` is
/// not. One backward pass may run at a time. Copies are the same replica. A model that gains a
/// parameter or a buffer must be wrapped again.
template <class M>
class DistributedDataParallel {
 public:
  using Module = typename detail::ModuleInside<M>::type;

  /// Gives the module rank 0's parameters and buffers. If the replicas' models or options differ,
  /// all throw a UsageError that says how.
  DistributedDataParallel(std::shared_ptr<Module> module, c10::intrusive_ptr<c10d::Backend> group,
                          const DataParallelOptions& options = {})
      : module_(std::move(module)),
        replica_(detail::make_replica(module_, std::move(group), options)) {}

  DistributedDataParallel(const M& holder, c10::intrusive_ptr<c10d::Backend> group,
                          const DataParallelOptions& options = {})
    requires(!std::is_same_v<M, Module>)
      : DistributedDataParallel(holder.is_empty() ? std::shared_ptr<Module>() : holder.ptr(),
                                std::move(group), options) {}

  template <class... Args>
  auto forward(Args&&... arguments) const {
    detail::before_forward(*replica_);
    auto output = module_->forward(std::forward<Args>(arguments)...);
    detail::watch_outputs(*replica_, output);
    return output;
  }

  template <class... Args>
  auto operator()(Args&&... arguments) const {
    return forward(std::forward<Args>(arguments)...);
  }

  Module& module() const { return *module_; }
  Module* operator->() const { return module_.get(); }
  std::vector<at::Tensor> parameters() const { return module_->parameters(); }

  /// For accumulating over several batches. The first backward pass after the guard has gone
  /// averages all that has been added up.
  NoSyncGuard no_sync() const { return NoSyncGuard(replica_); }

  /// For replicas with different numbers of batches: each calls this when it has no more. It takes
  /// part in the others' backward passes, with no new gradient of its own, until all have called
  /// it. Then all have the parameters and buffers of the one that trained longest.
  ///
  /// After each such pass the averages are in `grad()`, and in this thread's autograd context if it
  /// has one, and `step` is called. An optimizer with state, such as momentum, must step there. If
  /// it does not and training goes on, all ranks get a UsageError once the replicas drift apart.
  void join(const std::function<void()>& step = nullptr) const {
    detail::join_replicas(*replica_, step);
  }

 private:
  std::shared_ptr<Module> module_;
  std::shared_ptr<detail::Replica> replica_;
};

template <class M>
DistributedDataParallel(std::shared_ptr<M>, c10::intrusive_ptr<c10d::Backend>,
                        const DataParallelOptions& = {}) -> DistributedDataParallel<M>;

}  // namespace tensorcall
