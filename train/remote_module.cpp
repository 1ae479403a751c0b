#include <algorithm>
#include <iterator>

#include <torch/nn/module.h>

#include <tensorcall/train/remote_module.h>

namespace tensorcall::detail {
namespace {

using TensorsSignature = SignatureOf<void, NamedTensorRefs, ModuleTensors, bool>;
using ModeSignature = SignatureOf<void, bool, std::optional<bool>>;

NamedTensorRefs serve_tensors(torch::nn::Module& module, ModuleTensors which, bool recurse) {
  NamedTensorRefs refs;
  for (const auto& item : which == ModuleTensors::Parameters ? module.named_parameters(recurse)
                                                             : module.named_buffers(recurse)) {
    refs.emplace_back(item.key(),
                      make_local_ref(*scope_agent(), make_value<at::Tensor>(item.value())));
  }
  return refs;
}

bool serve_mode(torch::nn::Module& module, std::optional<bool> training) {
  if (training) {
    module.train(*training);
  }
  return module.is_training();
}

template <class Signature, class Serve>
void add_control(Registry& registry, const ModuleType& type, const FunctionInfo& info,
                 Serve serve) {
  registry.insert(info, Handler::Kind::Method, &type.id, [&type, serve](void* object, Reader& in) {
    return run_handler<typename Signature::Result>(
        std::bind_front(serve, std::ref(type.as_module(object))), in,
        typename Signature::Parameters{});
  });
}

template <class Signature, class... Args>
auto call_control(const RefTarget& module, const FunctionInfo& info, const Args&... arguments) {
  using Result = typename Signature::Result;
  return take_result<Result>(start_method_call<Signature>(module, info, CallStyle::Blocking,
                                                          &decode_value<Result>, arguments...));
}

}  // namespace

ModuleType::ModuleType(const std::string& name, const std::string& forward_signature,
                       const std::type_info& type, torch::nn::Module& (*to_base)(void*))
    : id(type),
      as_module(to_base),
      forward("module " + name + "::forward", forward_signature),
      tensors("module " + name + "::parameters", TensorsSignature::describe()),
      mode("module " + name + "::train", ModeSignature::describe()),
      stage("pipeline stage of " + name, "(module, stage) -> stage") {}

void add_module_controls(Registry& registry, const ModuleType& type) {
  add_control<TensorsSignature>(registry, type, type.tensors, &serve_tensors);
  add_control<ModeSignature>(registry, type, type.mode, &serve_mode);
}

NamedTensorRefs module_tensors(const RefTarget& module, const ModuleType& type, ModuleTensors which,
                               bool recurse) {
  return call_control<TensorsSignature>(module, type.tensors, which, recurse);
}

std::vector<RRef<at::Tensor>> without_names(const NamedTensorRefs& tensors) {
  std::vector<RRef<at::Tensor>> refs;
  std::ranges::transform(tensors, std::back_inserter(refs), &NamedTensorRefs::value_type::second);
  return refs;
}

bool module_mode(const RefTarget& module, const ModuleType& type, std::optional<bool> training) {
  return call_control<ModeSignature>(module, type.mode, training);
}

}  // namespace tensorcall::detail
