// The policy and the value function, as functions of their weights. network.py has the same ones.
//
//   input.mean, input.variance, input.count   Statistics of all observations so far
//   policy.N.weight, policy.N.bias            Layers 0 to 2, which give the mean of each action
//   policy.log_std                            The logarithm of each action's standard deviation
//   value.N.weight, value.N.bias              Layers 0 to 2, which give the reward still to come
#pragma once

#include "impala/messages.h"

namespace impala {

/// Draws them from libtorch's default generator.
Weights initial_weights(const Task& task);

/// Adds `observations`, one to a row, to the statistics by which the inputs are normalised.
void update_statistics(Weights& weights, const at::Tensor& observations);

/// The networks' inputs: each observation in standard deviations from its mean.
at::Tensor normalised(const Weights& weights, const at::Tensor& observations);

at::Tensor action_means(const Weights& weights, const at::Tensor& inputs);

/// The log density of `actions` under the policy that has these `means`.
at::Tensor log_probs(const Weights& weights, const at::Tensor& means, const at::Tensor& actions);

at::Tensor values(const Weights& weights, const at::Tensor& inputs);

}  // namespace impala
