#pragma once

// How modules of one type are created and driven, on the caller and on the host.

#include <functional>
#include <string>
#include <typeinfo>
#include <utility>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/rref/rref.h>
#include <tensorcall/train/modules/module_device.h>

namespace tensorcall::detail {

template <class M>
struct ModuleInside {
  using type = M;
};

/// A holder such as torch::nn::Linear stands for the module that it holds.
template <class M>
  requires requires { typename M::ContainedType; }
struct ModuleInside<M> {
  using type = typename M::ContainedType;
};

template <class M>
using ForwardOf = SignatureFor<&M::forward>;

template <class M>
concept TensorToTensor = std::is_same_v<typename ForwardOf<M>::Returned, at::Tensor> &&
                         std::is_invocable_v<decltype(&M::forward), M&, at::Tensor>;

struct ModuleType {
  ModuleType(const std::string& name, const std::string& forward_signature,
             const std::type_info& type, torch::nn::Module& (*to_base)(void*));

  const std::type_info& id;
  torch::nn::Module& (*as_module)(void* object);
  FunctionInfo forward;
  FunctionInfo tensors;
  FunctionInfo mode;
  FunctionInfo stage;
};

template <class M>
const ModuleType& module_type() {
  static_assert(std::is_base_of_v<torch::nn::Module, M>,
                "tensorcall: a remote module must be a torch::nn::Module");
  static const auto& type =
      *new ModuleType(cpp_name<M>(), ForwardOf<M>::describe(), typeid(M),
                      [](void* object) -> torch::nn::Module& { return *static_cast<M*>(object); });
  return type;
}

template <class M, class... Args>
const FunctionInfo& module_constructor_info() {
  static const auto& info =
      *new FunctionInfo("new module " + cpp_name<M>(), constructor_info<M, Args...>().signature);
  return info;
}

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
