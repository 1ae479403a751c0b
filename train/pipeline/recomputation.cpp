#include <unordered_set>

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <torch/nn/module.h>

#include <tensorcall/base/error.h>
#include <tensorcall/train/pipeline/recomputation.h>

namespace tensorcall::detail {
namespace {

at::Tensor generator_state(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_generator_state(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

}  // namespace

Recomputation::Recomputation(const torch::nn::Module& module, c10::function_ref<void()> forward) {
  std::unordered_set<const c10::TensorImpl*> seen;
  std::unordered_set<c10::Device> devices{c10::kCPU, device_of(module)};
  for (const at::Tensor& buffer : module.buffers()) {
    if (buffer.defined() && seen.insert(buffer.unsafeGetTensorImpl()).second) {
      buffers_.push_back({buffer, buffer.detach().clone()});
      devices.insert(buffer.device());
    }
  }
  for (const at::Tensor& parameter : module.parameters()) {
    devices.insert(parameter.device());
  }
  for (const c10::Device device : devices) {
    const at::Generator& generator = at::globalContext().defaultGenerator(device);
    draws_.push_back({generator, generator_state(generator), {}});
  }
  forward();
  for (Draws& draws : draws_) {
    draws.state_after = generator_state(draws.generator);
  }
  std::erase_if(draws_, [](const Draws& d) { return d.state_after.equal(d.state_before); });
}

void Recomputation::replay(Lock generators, c10::function_ref<void()> forward,
                           c10::function_ref<void()> backward) const {
  // The new graph may save a buffer, so the present values come back only after the backward pass.
  std::vector<at::Tensor> present;
  const auto restore = c10::make_scope_exit([&] {
    for (size_t i = 0; i < present.size(); ++i) {
      buffers_[i].tensor.set_data(present[i]);
    }
  });
  for (const auto& [tensor, value] : buffers_) {
    present.push_back(tensor.variable_data());
    tensor.set_data(value);
  }
  repeat_draws(forward);
  generators.unlock();

  // Data parallelism gives a replica its leader's buffers at the end of a backward pass.
  std::vector<at::Tensor> replayed;
  replayed.reserve(buffers_.size());
  for (const Buffer& buffer : buffers_) {
    replayed.push_back(buffer.tensor.detach().clone());
  }
  backward();
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (const at::Tensor now = buffers_[i].tensor.variable_data();
        now.layout() == at::kStrided && !now.equal(replayed[i])) {
      present[i].copy_(now);
    }
  }
}

void Recomputation::repeat_draws(c10::function_ref<void()> forward) const {
  std::vector<at::Tensor> present;
  const auto restore = c10::make_scope_exit([&] {
    for (size_t i = 0; i < present.size(); ++i) {
      set_generator_state(draws_[i].generator, present[i]);
    }
  });
  for (const Draws& draws : draws_) {
    present.push_back(generator_state(draws.generator));
    set_generator_state(draws.generator, draws.state_before);
  }
  forward();
  for (const Draws& draws : draws_) {
    // If nothing was drawn now, the earlier draws were all another thread's, and did no harm.
    if (const at::Tensor state = generator_state(draws.generator);
        !state.equal(draws.state_after) && !state.equal(draws.state_before)) {
      throw Error(
          "a stage cannot be recomputed, because another thread of its process drew random numbers "
          "during its forward pass; give that thread a generator of its own");
    }
  }
}

Recomputation::Lock Recomputation::lock_generators() {
  static constinit std::mutex mutex;
  return std::unique_lock(mutex);
}

}  // namespace tensorcall::detail
