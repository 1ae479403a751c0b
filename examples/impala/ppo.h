// Asynchronous PPO. ppo.py is the same in Python.
//
// A rollout was played with weights that are an update or two old. V-trace (Espeholt et al., 2018)
// corrects for that lag, and PPO's clipping (Schulman et al., 2017) then lets the learner pass over
// each batch several times.
#pragma once

#include <memory>
#include <vector>

#include "impala/messages.h"

namespace torch::optim {
class Adam;
}

namespace impala {

constexpr std::size_t kRolloutsPerUpdate = 8;

/// How much better than expected each action turned out. All tensors are [step, simulator].
///
/// `errors` are the one-step errors of the value function. A step also gets the next one's
/// advantage, times `decay` and that step's `importance`, unless its episode `ended`.
at::Tensor vtrace_advantages(const at::Tensor& errors, const at::Tensor& importance,
                             const at::Tensor& ended, double decay);

/// What PPO maximises. An action's gain stops growing once its probability has changed by a fifth.
at::Tensor clipped_gains(const at::Tensor& ratios, const at::Tensor& advantages);

class Trainer {
 public:
  Trainer(const Task& task, c10::Device device);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  void update(const std::vector<Rollout>& rollouts);

  /// A copy on the CPU.
  [[nodiscard]] Weights weights() const;

  /// The weights and the optimizer's state, on the CPU.
  [[nodiscard]] Weights state() const;
  /// Throws if `saved` lacks a tensor of `state()`, or has it in another shape.
  void restore(const Weights& saved);

 private:
  /// The same as `state()`, but the tensors themselves.
  [[nodiscard]] Weights live_state() const;

  c10::Device device_;
  Weights weights_;
  std::unique_ptr<torch::optim::Adam> optimizer_;
};

}  // namespace impala
