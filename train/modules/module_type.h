#pragma once

// How the callers and the hosts of modules name a type of module.

#include <concepts>
#include <functional>
#include <string>
#include <typeinfo>
#include <utility>
#include <vector>

#include <tensorcall/agent/typed/registry.h>
#include <tensorcall/rref/rref.h>
#include <tensorcall/train/modules/module_device.h>
#include <tensorcall/train/modules/options_codec.h>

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

template <class Method>
inline constexpr bool kTakesSendables = false;
template <class C, class R, class... Ps, bool NoThrow>
inline constexpr bool kTakesSendables<R (C::*)(Ps...) noexcept(NoThrow)> =
    (Sendable<Stored<Ps>> && ...);
template <class C, class R, class... Ps, bool NoThrow>
inline constexpr bool kTakesSendables<R (C::*)(Ps...) const noexcept(NoThrow)> =
    (Sendable<Stored<Ps>> && ...);

template <class M>
concept HasSendableForward = kTakesSendables<decltype(&M::forward)>;

/// How the `forward` of an `M` is called.
template <class M>
struct Forward {
  static constexpr auto kFunction = &M::forward;
  static auto of(M& module) { return std::bind_front(kFunction, &module); }
};

/// The `forward` of a Sequential is a template, and that of a ConvTranspose2d has an optional
/// parameter that cannot be sent. Such a one is called with a tensor alone.
template <class M>
  requires(!HasSendableForward<M>) && requires(M& module, at::Tensor input) {
    { module.forward(input) } -> std::same_as<at::Tensor>;
  }
struct Forward<M> {
  static constexpr Function<"forward", at::Tensor(at::Tensor)> kFunction{};
  static auto of(M& module) {
    return [&module](at::Tensor input) { return module.forward(std::move(input)); };
  }
};

template <class M>
using ForwardOf = SignatureFor<Forward<M>::kFunction>;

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
};

/// A remote module of any type.
struct ModuleRef {
  RefTarget target;
  const ModuleType* type;
};

/// `Parameters` leaves out the copies of tied weights.
enum class ModuleTensors : uint8_t { Parameters, ParametersAndCopies, Buffers };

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

/// Makes a remote module of what a holder on its host holds.
template <class Holder>
const FunctionInfo& module_from_holder_info() {
  static const auto& info = *new FunctionInfo("module from " + cpp_name<Holder>());
  return info;
}

}  // namespace tensorcall::detail
