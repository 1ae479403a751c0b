#include "impala/network.h"

#include <array>
#include <cmath>
#include <numbers>

#include <ATen/ATen.h>

namespace impala {
namespace {

constexpr int kLayers = 3;
constexpr std::int64_t kHiddenUnits = 64;
constexpr double kMaxInput = 10;

void add_layers(Weights& weights, const std::string& network, std::int64_t inputs,
                std::int64_t outputs, double output_gain) {
  const std::array sizes{inputs, kHiddenUnits, kHiddenUnits, outputs};
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string name = network + "." + std::to_string(layer);
    const double gain = layer == kLayers - 1 ? output_gain : 1;
    weights[name + ".weight"] =
        at::randn({sizes[layer + 1], sizes[layer]}) * (gain / std::sqrt(sizes[layer]));
    weights[name + ".bias"] = at::zeros({sizes[layer + 1]});
  }
}

at::Tensor run_layers(const Weights& weights, const std::string& network, at::Tensor x) {
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string name = network + "." + std::to_string(layer);
    x = at::linear(layer == 0 ? x : x.tanh(), weights.at(name + ".weight"),
                   weights.at(name + ".bias"));
  }
  return x;
}

}  // namespace

Weights initial_weights(const Task& task) {
  Weights weights{{"input.mean", at::zeros({task.observations})},
                  {"input.variance", at::ones({task.observations})},
                  {"input.count", at::zeros({})},
                  {"policy.log_std", at::zeros({task.actions})}};
  // A small last layer makes the first actions mere noise, whatever the observations are.
  add_layers(weights, "policy", task.observations, task.actions, 0.01);
  add_layers(weights, "value", task.observations, 1, 1);
  return weights;
}

void update_statistics(Weights& weights, const at::Tensor& observations) {
  at::Tensor& mean = weights.at("input.mean");
  at::Tensor& variance = weights.at("input.variance");
  const at::Tensor share =
      observations.size(0) / weights.at("input.count").add_(observations.size(0));
  const at::Tensor shift = observations.mean(0) - mean;
  const at::Tensor spread = (observations - observations.mean(0)).square().mean(0);
  variance.copy_((1 - share) * (variance + share * shift.square()) + share * spread);
  mean.add_(share * shift);
}

at::Tensor normalised(const Weights& weights, const at::Tensor& observations) {
  const at::Tensor scale = (weights.at("input.variance") + 1e-8).rsqrt();
  return ((observations - weights.at("input.mean")) * scale).clamp(-kMaxInput, kMaxInput);
}

at::Tensor action_means(const Weights& weights, const at::Tensor& inputs) {
  return run_layers(weights, "policy", inputs);
}

at::Tensor log_probs(const Weights& weights, const at::Tensor& means, const at::Tensor& actions) {
  const at::Tensor& log_std = weights.at("policy.log_std");
  const at::Tensor deviations = (actions - means) / log_std.exp();
  return (-0.5 * (deviations.square() + std::log(2 * std::numbers::pi)) - log_std).sum(-1);
}

at::Tensor values(const Weights& weights, const at::Tensor& inputs) {
  return run_layers(weights, "value", inputs).squeeze(-1);
}

}  // namespace impala
