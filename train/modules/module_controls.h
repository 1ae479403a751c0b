#pragma once

// What a host serves for modules of one type, and how a caller asks for it.

#include <memory>
#include <optional>
#include <vector>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/train/modules/module_device.h>
#include <tensorcall/train/modules/module_type.h>

namespace tensorcall::detail {

/// The tensors of modules that make up one model, from the first module to the last.
NamedTensorRefs module_tensors(const std::vector<ModuleRef>& model, ModuleTensors which,
                               bool recurse);
std::vector<RRef<at::Tensor>> without_names(const NamedTensorRefs& tensors);
/// Sets whether the module trains, if that is given, and returns whether it does.
bool module_mode(const ModuleRef& module, std::optional<bool> training);
/// Serves `module_tensors`, `module_mode` and `link_to` for modules of this type.
void add_module_controls(Registry& registry, const ModuleType& type);

template <class Given>
struct ModuleEntry {
  using M = typename ModuleInside<Given>::type;

  template <class... Args>
  static void add(Registry& registry) {
    registry.insert(module_constructor_info<M, Args...>(), Handler::Kind::Constructor, nullptr,
                    &make<Args...>);
    if constexpr (!std::is_same_v<Given, M>) {
      if (const FunctionInfo& info = module_from_holder_info<Given>(); !registry.contains(info)) {
        registry.insert(info, Handler::Kind::Function, nullptr, &from_holder);
      }
    }
    const ModuleType& type = module_type<M>();
    if (registry.contains(type.forward)) {
      return;  // This is a further constructor.
    }
    registry.insert(type.forward, Handler::Kind::Method, &type.id, &forward);
    add_module_controls(registry, type);
  }

 private:
  template <class... Args>
  static Outcome make(void* /*object*/, Reader& in) {
    const auto device = in.read<c10::Device>();
    const Value module = construct<M, Args...>(in);
    return {place_module(module, module.as<M>(), device)};
  }

  static Outcome from_holder(void* /*object*/, Reader& in) {
    const auto device = in.read<c10::Device>();
    const auto holder = in.read<RRef<Given>>();
    in.finish();
    const std::shared_ptr<M> module = holder.local_value().ptr();
    return {place_module({module, &value_type<M>()}, *module, device)};
  }

  static Outcome forward(void* object, Reader& in) {
    in.bring_to(device_of(*static_cast<M*>(object)));
    return run_handler<typename ForwardOf<M>::Returned>(Forward<M>::of(*static_cast<M*>(object)),
                                                        in, typename ForwardOf<M>::Parameters{});
  }
};

}  // namespace tensorcall::detail
