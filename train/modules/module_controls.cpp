#include <algorithm>
#include <iterator>

#include <torch/nn/module.h>

#include <tensorcall/train/modules/module_controls.h>
#include <tensorcall/train/modules/module_tensors.h>

namespace tensorcall::detail {
namespace {

using TensorsSignature =
    SignatureOf<void, NamedTensorRefs, std::vector<ModuleLink>, uint64_t, ModuleTensors, bool>;
using ModeSignature = SignatureOf<void, bool, std::optional<bool>>;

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

ModuleType::ModuleType(const std::string& type_name, const std::string& forward_signature,
                       const std::type_info& type, torch::nn::Module& (*to_base)(void*))
    : name(type_name),
      id(type),
      as_module(to_base),
      forward("module " + name + "::forward", forward_signature),
      link("module " + name + "::state_dict", "(module) -> link"),
      tensors("module " + name + "::parameters", TensorsSignature::describe()),
      mode("module " + name + "::train", ModeSignature::describe()) {}

void add_module_controls(Registry& registry, const ModuleType& type) {
  add_control<TensorsSignature>(registry, type, type.tensors, &make_tensor_refs);
  add_control<ModeSignature>(registry, type, type.mode, &serve_mode);
  ModuleWeights::add_linker(registry, type);
}

NamedTensorRefs module_tensors(const std::vector<ModuleRef>& model, ModuleTensors which,
                               bool recurse) {
  std::vector<ModuleLink> links;
  std::ranges::transform(model, std::back_inserter(links), &link_to);
  NamedTensorRefs all;
  for (uint64_t place = 0; place < model.size(); ++place) {
    const auto& [target, type] = model[place];
    NamedTensorRefs own =
        call_control<TensorsSignature>(target, type->tensors, links, place, which, recurse);
    std::ranges::move(own, std::back_inserter(all));
  }
  return all;
}

std::vector<RRef<at::Tensor>> without_names(const NamedTensorRefs& tensors) {
  std::vector<RRef<at::Tensor>> refs;
  std::ranges::transform(tensors, std::back_inserter(refs), &NamedTensorRefs::value_type::second);
  return refs;
}

bool module_mode(const ModuleRef& module, std::optional<bool> training) {
  return call_control<ModeSignature>(module.target, module.type->mode, training);
}

}  // namespace tensorcall::detail
