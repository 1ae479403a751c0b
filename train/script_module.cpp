#include <torch/csrc/jit/serialization/import.h>

#include <tensorcall/base/error.h>
#include <tensorcall/train/script_module.h>

namespace tensorcall::detail {

struct ScriptRunner::Script {
  struct Buffer {
    torch::jit::Module owner;
    std::string name;
    at::Tensor tensor;
  };

  /// Gives `twin` the very tensors of `part`, and a submodule for each of its submodules.
  void share_tensors(const torch::jit::Module& part, torch::nn::Module& twin) {
    for (const auto& [name, tensor] : part.named_parameters(/*recurse=*/false)) {
      twin.register_parameter(name, tensor, tensor.requires_grad());
    }
    for (const auto& [name, tensor] : part.named_buffers(/*recurse=*/false)) {
      buffers.push_back({part, name, twin.register_buffer(name, tensor)});
    }
    for (const auto& [name, child] : part.named_children()) {
      share_tensors(child, *twin.register_module(name, std::make_shared<torch::nn::Module>(name)));
    }
  }

  torch::jit::Module module;
  std::vector<Buffer> buffers = {};
};

ScriptRunner::ScriptRunner(const std::string& path) try : torch
  ::nn::Module("ScriptModule") {
    script_ = std::make_shared<Script>(Script{torch::jit::load(path, c10::Device(c10::kCPU))});
    TORCH_CHECK(script_->module.find_method("forward"), "it has no forward");
    script_->share_tensors(script_->module, *this);
    torch::nn::Module::train(script_->module.is_training());
  }
catch (const c10::Error& error) {
  throw Error("cannot load the TorchScript file \"" + printable(path) +
              "\": " + error.what_without_backtrace());
}

void ScriptRunner::train(bool on) {
  torch::nn::Module::train(on);
  script_->module.train(on);
}

c10::IValue ScriptRunner::run(std::vector<c10::IValue> arguments) {
  c10::IValue result = script_->module.forward(std::move(arguments));
  // A script may assign another tensor to a buffer, and checkpoints know only the first.
  for (auto& [owner, name, tensor] : script_->buffers) {
    if (const c10::IValue now = owner.attr(name);
        now.isTensor() && !now.toTensor().is_same(tensor)) {
      tensor.set_data(now.toTensor().detach());
      owner.setattr(name, tensor);
    }
  }
  return result;
}

}  // namespace tensorcall::detail
