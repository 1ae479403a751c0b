// A model's weights across workers, beside twins that are trained in this process.
#pragma once

#include <vector>

#include <tensorcall/rpc/rpc.h>

#include "catch_and_torch.h"

namespace examples::testing {

using Weights = std::vector<at::Tensor>;
using RemoteWeights = std::vector<tensorcall::RRef<at::Tensor>>;

inline constexpr int kComparedSteps = 20;

inline void copy_weights(const RemoteWeights& from, const Weights& to) {
  REQUIRE(from.size() == to.size());
  const torch::NoGradGuard no_graph;
  for (std::size_t i = 0; i < from.size(); ++i) {
    to[i].copy_(from[i].to_here());
  }
}

/// Checks that each weight differs from its local twin by a tiny part of the way that it has come.
inline void check_same_training(const RemoteWeights& remote, const Weights& local,
                                const Weights& start) {
  for (std::size_t i = 0; i < remote.size(); ++i) {
    CAPTURE(i);
    const auto moved = local[i].dist(start[i]).item<double>();
    CHECK(local[i].dist(remote[i].to_here()).item<double>() < 1e-3 * moved);
  }
}

inline Weights clones_of(Weights weights) {
  for (at::Tensor& weight : weights) {
    weight = weight.detach().clone();
  }
  return weights;
}

}  // namespace examples::testing
