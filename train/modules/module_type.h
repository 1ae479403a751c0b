#pragma once

// How the callers and the hosts of modules name a type of module.

#include <string>
#include <typeinfo>
#include <utility>
#include <vector>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/rref/rref.h>
#include <tensorcall/train/modules/module_device.h>

namespace tensorcall {

/// References to a module's tensors under their names, in libtorch's order.
using NamedTensorRefs = std::vector<std::pair<std::string, RRef<at::Tensor>>>;

}  // namespace tensorcall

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
  ModuleType(const std::string& type_name, const std::string& forward_signature,
             const std::type_info& type, torch::nn::Module& (*to_base)(void*));

  std::string name;
  const std::type_info& id;
  torch::nn::Module& (*as_module)(void* object);
  FunctionInfo forward;
  FunctionInfo link;
  FunctionInfo tensors;
  FunctionInfo mode;
  FunctionInfo stage;
};

/// A remote module of any type.
struct ModuleRef {
  RefTarget target;
  const ModuleType* type;
};

enum class ModuleTensors : uint8_t { Parameters, Buffers };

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

}  // namespace tensorcall::detail
