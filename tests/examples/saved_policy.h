#pragma once

#include <map>
#include <string>
#include <tuple>

#include "catch_and_torch.h"
#include "support/files.h"

namespace examples::testing {

/// Reads the file of `rl_cartpole --save` as docs/examples.md tells users to. Their code relies on
/// these names and shapes, so this must keep working unchanged.
class SavedPolicy {
 public:
  explicit SavedPolicy(const std::string& path) {
    const std::string bytes = tensorcall::test::read_file(path);
    const c10::IValue pairs = torch::pickle_load({bytes.begin(), bytes.end()});
    for (const c10::IValue& pair : pairs.toTupleRef().elements()) {
      const auto [name, weight] = pair.to<std::tuple<std::string, at::Tensor>>();
      weights_[name] = weight;
    }
  }

  [[nodiscard]] at::Tensor logits(const at::Tensor& states) const {
    const at::Tensor hidden =
        at::linear(states, weights_.at("hidden.weight"), weights_.at("hidden.bias")).relu();
    return at::linear(hidden, weights_.at("output.weight"), weights_.at("output.bias"));
  }

 private:
  std::map<std::string, at::Tensor> weights_;
};

}  // namespace examples::testing
