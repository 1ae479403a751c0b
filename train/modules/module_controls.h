#pragma once

// What a host serves for modules of one type, and how a caller asks for it.

#include <functional>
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

/// The tensor, or a copy if anything else holds its memory. A stage's output outlives the module's
/// turn, and the next `forward` may write to it.
at::Tensor unshared(at::Tensor output);
/// Runs a module's forward on its host, in the module's turn.
using StageForward = std::function<at::Tensor(at::Tensor)>;
/// Lets modules of this type be pipeline stages. `read_module` reads a reference to one.
void add_stage_maker(Registry& registry, const ModuleType& type,
                     StageForward (*read_module)(Reader&));

template <class Given>
struct ModuleEntry {
  using M = typename ModuleInside<Given>::type;

  template <class... Args>
  static void add(Registry& registry) {
    registry.insert(module_constructor_info<M, Args...>(), Handler::Kind::Constructor, nullptr,
                    &make<Args...>);
    const ModuleType& type = module_type<M>();
    if (registry.contains(type.forward)) {
      return;  // This is a further constructor.
    }
    registry.insert(type.forward, Handler::Kind::Method, &type.id, &forward);
    add_module_controls(registry, type);
    if constexpr (TensorToTensor<M>) {
      add_stage_maker(registry, type, [](Reader& in) -> StageForward {
        return [module = in.read<RRef<M>>()](const at::Tensor& input) {
          return module.with_local([&](M& local) {
            const c10::Device device = device_of(local);
            return unshared(local.forward(input.to(device, /*non_blocking=*/!device.is_cpu())));
          });
        };
      });
    }
  }

 private:
  template <class... Args>
  static Outcome make(void* /*object*/, Reader& in) {
    const auto device = in.read<c10::Device>();
    const Value module = construct<M, Args...>(in);
    return {place_module(module, module.as<M>(), device)};
  }

  static Outcome forward(void* object, Reader& in) {
    in.bring_to(device_of(*static_cast<M*>(object)));
    return run_handler<typename ForwardOf<M>::Returned>(
        std::bind_front(&M::forward, static_cast<M*>(object)), in,
        typename ForwardOf<M>::Parameters{});
  }
};

}  // namespace tensorcall::detail
