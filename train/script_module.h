#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <ATen/core/ivalue.h>
#include <torch/nn/module.h>

namespace tensorcall {
namespace detail {

/// The part of a ScriptModule that does not depend on its signature.
class ScriptRunner : public torch::nn::Module {
 public:
  explicit ScriptRunner(const std::string& path);

  void train(bool on = true) override;

 protected:
  c10::IValue run(std::vector<c10::IValue> arguments);

 private:
  struct Script;
  std::shared_ptr<Script> script_;
};

}  // namespace detail

template <class Signature = at::Tensor(at::Tensor)>
class ScriptModule;

/// A TorchScript file as a torch::nn module, with the script's parameters and buffers under their
/// own names. `R(Parameters...)` is the signature of its `forward`.
///
///     registry.add_module<ScriptModule<>, std::string>();          // On the host.
///     RemoteModule<ScriptModule<>> net("worker1", "resnet.pt");    // The host opens the file.
template <class R, class... Parameters>
class ScriptModule<R(Parameters...)> : public detail::ScriptRunner {
 public:
  /// Throws an Error that names the file if it is not a TorchScript module with a `forward`.
  explicit ScriptModule(const std::string& path) : ScriptRunner(path) {}

  R forward(Parameters... arguments) {
    return run({c10::IValue(std::move(arguments))...}).template to<R>();
  }
};

}  // namespace tensorcall
